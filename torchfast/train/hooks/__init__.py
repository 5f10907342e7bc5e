"""The hooks that implement a TrainerDesc's options. A hand-written loop can call them too."""
