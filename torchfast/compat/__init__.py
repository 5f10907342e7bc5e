"""The names of other libraries, as thin adapters."""
