"""EMA support for modules with extra state, hooks, patched methods or a custom `train()`."""
