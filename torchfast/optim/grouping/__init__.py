"""Decides which of a model's parameters Muon takes, and which AdamW."""

from torchfast.optim.grouping.groups import muon_groups

__all__ = ["muon_groups"]
