"""The parts of `torchfast fold`: read a checkpoint, choose its weights, and export the model."""
