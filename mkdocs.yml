site_name: torchfast
use_directory_urls: false # so that the built site also opens from a folder
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            filters: ["!^_"]
            docstring_options: { warn_missing_types: false }
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight, toc: { permalink: true }]
validation: { omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn }
nav:
  - Start: [index.md, install.md, tutorial.md, migrating.md]
  - Train: [conv-training.md, optim.md, moments.md, muon.md, ema.md, loop.md, train.md, data.md]
  - Frameworks: [ultralytics.md, timm.md, lightning.md, transformers.md, accelerate.md]
  - Deploy: [fold.md, deploy.md]
  - Count: [memory.md, flops.md, mfu.md, graph.md]
  - Reference:
      - Optimizers: reference/optim.md
      - EMA: reference/ema.md
      - Folding: reference/fold.md
      - Counts: reference/counts.md
      - Frameworks: reference/callbacks.md
      - The loop: reference/loop.md
      - Trainers: reference/train.md
      - Data: reference/data.md
      - Graphs: reference/graph.md
      - Backends: reference/backends.md
  - Inside: [performance.md, cuda.md, architecture.md]
