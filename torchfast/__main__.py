from torchfast.cli import main

raise SystemExit(main())
