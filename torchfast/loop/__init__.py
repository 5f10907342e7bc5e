"""What a training loop needs around its model: devices, ranks, optimizers and checkpoints."""

from torchfast.common._wrappers import unwrap
from torchfast.loop.checkpoint import load_checkpoint, save_checkpoint
from torchfast.loop.devices import select_device, synchronized_time
from torchfast.loop.hub import hub_load
from torchfast.loop.images import scale_images
from torchfast.loop.layers import prune_, replace_classifier_, sparsity
from torchfast.loop.optimizers import make_optimizer, parameter_groups
from torchfast.loop.ranks import data_parallel, process_group, rank_zero_first
from torchfast.loop.stopping import EarlyStopping

__all__ = [
    "EarlyStopping",
    "data_parallel",
    "hub_load",
    "load_checkpoint",
    "make_optimizer",
    "parameter_groups",
    "process_group",
    "prune_",
    "rank_zero_first",
    "replace_classifier_",
    "save_checkpoint",
    "scale_images",
    "select_device",
    "sparsity",
    "synchronized_time",
    "unwrap",
]
