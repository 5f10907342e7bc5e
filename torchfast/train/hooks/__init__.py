"""Options, as hooks that a hand-written loop can call too."""
