"""Counts attention scores: all of them, the causal ones, or those that a mask allows."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from torchfast.common._internals import unwatched
from torchfast.dry_run.formula import Formula, grid, without_repeats
from torchfast.dry_run.values import Values
from torchfast.flops.internals import Blocks

# An additive mask blocks a score at this value or below: BERT's -10,000, rounded to bfloat16.
_BLOCKING = -9984
_BLOCK_ELEMENTS = 1 << 22

NOT_ASKED = "causal=True has met a mask, which only masked=True follows"
NO_VALUES = "a mask has no known values; give it, or what it is made from, as a real tensor"
NO_LENGTHS = "the lengths of sequences have no known values; give them as a real tensor"
WRITTEN_OUT = (
    "attention is written out as products and a softmax, which compute every score; "
    "use scaled_dot_product_attention"
)


def band(rows: int, columns: int, lowest: int | None, highest: int | None) -> int:
    """The number of cells with lowest <= column - row <= highest. None is no bound."""

    def ramp(last: int) -> int:  # the sum of 1, 2, ..., last, each limited to `columns`
        rising = min(max(last, 0), columns)
        return rising * (rising + 1) // 2 + max(last - columns, 0) * columns

    def up_to(diagonal: int) -> int:
        return ramp(rows + diagonal) - ramp(diagonal)

    below = 0 if lowest is None else up_to(lowest - 1)
    return max(up_to(columns if highest is None else highest) - below, 0)


def is_causal_bias(mask: Any) -> bool:
    """True for torch.nn.attention.bias.CausalBias, whose import would load the compiler."""
    return type(mask).__name__ == "CausalBias"


class Masks:
    """Counts the query-key scores that attention calls compute, for a FLOP count.

    `causal` leaves out the scores that causal attention skips, and `masked` those that any mask
    blocks. `ignored` tallies, by reason, the masks that could not be taken into account.
    """

    def __init__(
        self, causal: bool, masked: bool, values: Values | None, ignored: Counter[str]
    ) -> None:
        self.follows_causal, self.follows_masks = causal or masked, masked
        self.ignored = ignored
        self._values = values
        self._counted: dict[Any, int] = {}  # most models give one mask to all their layers
        self._scores, self._are_scores_masked = 0, False

    def ignore(self, reason: str) -> None:
        if self.follows_causal:
            self.ignored[reason if self.follows_masks else NOT_ASKED] += 1

    def in_window(
        self, rows: int, columns: int, diagonal: int, causal: bool, left: Any, right: Any
    ) -> int:
        """Counts the scores of one sliding-window attention head.

        It has `rows` queries and `columns` keys. Query i sees from `left` keys before key `i +
        diagonal` to `right` keys after it, or none after it if `causal`. A None or negative side is
        unbounded. The window and `causal` apply only if the count was asked to follow them.
        """
        left, right = (None if side is None or side < 0 else side for side in (left, right))
        if not self.follows_masks:
            if left is not None or right:
                self.ignore(NOT_ASKED)
            causal, left, right = causal or right == 0, None, None
        if causal and self.follows_causal:
            right = 0
        lowest = None if left is None else diagonal - left
        return band(rows, columns, lowest, None if right is None else diagonal + right)

    def allowed(self, shape: tuple[int, ...], mask: Tensor | None, diagonal: int | None) -> int:
        """Returns how many attention scores, of a tensor of `shape`, `mask` leaves unmasked.

        If `diagonal` is given, scores above it are left out too, as by `torch.tril`. The mask and
        `diagonal` apply only if the count was asked to follow them, and the mask only if its values
        are known.
        """
        *batch, rows, columns = shape
        if mask is not None and is_causal_bias(mask):
            is_lower_right = mask.variant.name == "LOWER_RIGHT"  # type: ignore[attr-defined]
            mask, diagonal = None, (columns - rows) * is_lower_right
        if not self.follows_causal:
            diagonal = None
        if mask is not None and 0 not in shape:
            if self.follows_masks and (count := self._count(shape, mask, diagonal)) is not None:
                return count
            self.ignore(NO_VALUES)
        return math.prod(batch) * band(rows, columns, None, diagonal)

    def _count(self, shape: tuple[int, ...], mask: Tensor, diagonal: int | None) -> int | None:
        with unwatched():
            mask = mask.detach().expand(shape)
            distinct = without_repeats(mask)
            if diagonal is not None:
                distinct = distinct.expand(*distinct.shape[:-2], *shape[-2:])
            repeats = mask.numel() // distinct.numel()
            if self.is_real(mask):
                return repeats * _count_in_blocks(distinct, None, diagonal)
            if self._values is None or (formula := self._values.formula_of(distinct)) is None:
                return None
            view = distinct.shape, distinct.stride(), distinct.storage_offset()
            key = self._values.source_of(mask), view, diagonal
            if key not in self._counted:
                self._counted[key] = _count_in_blocks(distinct, formula, diagonal)
            return repeats * self._counted[key]

    def is_real(self, tensor: Tensor) -> bool:
        return self._values.is_real(tensor) if self._values else not tensor.is_meta

    def allowed_by_blocks(self, shape: tuple[int, ...], blocks: Blocks | None) -> int:
        """Returns how many attention scores of `shape` the flex attention mask `blocks` allows.

        All scores count if there is no mask, if masks are not followed, or if it cannot be read.
        """
        if blocks is not None:
            if self.follows_masks:
                try:
                    with unwatched():
                        return self._count_flex(shape, blocks)
                except (RuntimeError, NotImplementedError):  # its mask_mod reads a meta tensor
                    pass
            self.ignore(NO_VALUES)
        return math.prod(shape)

    def _count_flex(self, shape: tuple[int, ...], blocks: Blocks) -> int:
        """Returns how many attention scores of `shape` the flex attention mask `blocks` allows.

        As in the kernel, full blocks count entirely, and partial ones where `mask_mod` is true.
        """
        *_, rows, columns = shape
        height, width = blocks.size
        has_blocks = self.is_real(blocks.partial[0])
        device = blocks.partial[0].device if has_blocks else torch.device("cpu")
        batches, heads = blocks.partial[0].shape[:2]

        def columns_in(counts: Tensor | None, indices: Tensor, at: tuple[int, ...]) -> Tensor:
            if counts is None:
                return torch.arange(0, device=device)
            starts = indices[at][: int(counts[at])].long()[:, None] * width
            found = starts + torch.arange(min(width, columns), device=device)
            return found[found < columns]

        total = 0
        for batch in range(batches):
            for head in range(heads):
                for block, top in enumerate(range(0, rows, height)):
                    at, size = (batch, head, block), min(height, rows - top)
                    partial = torch.arange(columns, device=device)
                    if has_blocks:
                        total += size * len(columns_in(*blocks.full, at))
                        partial = columns_in(*blocks.partial, at)
                    total += _count_mask_mod(blocks.mask_mod, batch, head, top, size, partial)
        return total * (math.prod(shape[:-2]) // (batches * heads))

    def watch(self, name: str, result: Any) -> None:
        """Detects attention that is written by hand as `bmm`, masking and softmax.

        It is called with each operator's `name` and `result`. Such code computes every score before
        it masks any, so its mask does not lower the FLOP count, and is recorded in `ignored`.
        """
        size = result.numel() if isinstance(result, Tensor) else 0
        if name in ("bmm", "baddbmm"):
            self._scores, self._are_scores_masked = size, name == "baddbmm"
        elif name in ("add", "sub", "masked_fill", "where") and size == self._scores:
            self._are_scores_masked = True
        elif name in ("_softmax", "_safe_softmax", "_masked_softmax", "mm", "addmm"):
            is_masked = self._are_scores_masked or name == "_masked_softmax"
            if name.endswith("softmax") and is_masked and 0 < self._scores <= size:
                self.ignore(WRITTEN_OUT)
            self._scores, self._are_scores_masked = 0, False


def _count_in_blocks(mask: Tensor, formula: Formula | None, diagonal: int | None) -> int:
    """Counts the positions that an attention mask allows, a few rows at a time to save memory.

    If `formula` is given, it computes the elements, and `mask` gives only the shape. Positions
    above `diagonal` are left out, as by `torch.tril`.
    """
    *batch, rows, columns = mask.shape
    height, total = max(1, _BLOCK_ELEMENTS * rows // mask.numel()), 0
    for top in range(0, rows, height):
        part = mask[..., top : top + height, :]
        at = grid(*map(range, batch), range(top, top + part.shape[-2]), range(columns))
        allowed = formula.at(at) if formula else part
        if allowed.dtype != torch.bool:
            allowed = allowed > _BLOCKING
        if diagonal is not None:
            allowed = allowed & (at[-1] <= at[-2] + diagonal).to(allowed.device)
        total += int(allowed.count_nonzero()) * (part.numel() // allowed.numel())
    return total


def _count_mask_mod(
    mask_mod: Any, batch: int, head: int, top: int, rows: int, columns: Tensor
) -> int:
    from torch.nn.attention.flex_attention import create_mask

    def shifted(b: Tensor, h: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return mask_mod(b + batch, h + head, row + top, columns[column])

    if not len(columns):
        return 0
    return int(create_mask(shifted, 1, 1, rows, len(columns), columns.device).count_nonzero())
