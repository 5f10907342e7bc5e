"""Declarative training: a `TrainerDesc` says how a model, optimizer, loss and data are run."""

from torchfast.train.desc import TrainerDesc
from torchfast.train.entry import fit
from torchfast.train.hooks.base import Hook, Step
from torchfast.train.hooks.dump import DumpHook
from torchfast.train.hooks.tables import CopyHook, CounterHook, ScaleHook
from torchfast.train.hooks.watch import FetchHook, NanHook
from torchfast.train.job import Result

__all__ = [
    "CopyHook",
    "CounterHook",
    "DumpHook",
    "FetchHook",
    "Hook",
    "NanHook",
    "Result",
    "ScaleHook",
    "Step",
    "TrainerDesc",
    "fit",
]
