"""torch's optimizers, with gradient clipping, the step and an attached EMA in one pass."""

from torchfast.optim.adam import Adam, AdamW
from torchfast.optim.grouping import muon_groups
from torchfast.optim.lion import Lion
from torchfast.optim.muon import Muon
from torchfast.optim.sgd import SGD
from torchfast.optim.wrapping import unwrap

__all__ = ["SGD", "Adam", "AdamW", "Lion", "Muon", "muon_groups", "unwrap"]
