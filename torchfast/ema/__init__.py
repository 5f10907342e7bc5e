"""Exponential moving averages of a model's weights."""

from torchfast.ema.model_ema import ModelEMA

__all__ = ["ModelEMA"]
