"""Exponential moving averages of a model's weights."""

from torchfast.ema.libraries.swa import multi_avg_fn
from torchfast.ema.model_ema import ModelEMA
from torchfast.ema.posthoc import save_snapshot, synthesize
from torchfast.ema.schedules import (
    Constant,
    CosineRamp,
    EqualAverage,
    ExponentialRamp,
    HalfLife,
    PowerFunction,
    PowerWarmup,
    RationalRamp,
)
from torchfast.ema.state import LoadReport

__all__ = [
    "Constant",
    "CosineRamp",
    "EqualAverage",
    "ExponentialRamp",
    "HalfLife",
    "LoadReport",
    "ModelEMA",
    "PowerFunction",
    "PowerWarmup",
    "RationalRamp",
    "multi_avg_fn",
    "save_snapshot",
    "synthesize",
]
