"""The memory of a step, counted before it runs."""

from torchfast.memory.batches import largest_batch
from torchfast.memory.count import count_memory
from torchfast.memory.report import MemoryReport

__all__ = ["MemoryReport", "count_memory", "largest_batch"]
