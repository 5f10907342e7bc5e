"""Steps one parameter of any layout in pure torch: loads it, applies the rule, and stores it.

See `prepare` and ElementStep in csrc/math/optim.h. Nothing here synchronizes, except when torch
coalesces a sparse gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchfast.ops import memory, rounding
from torchfast.ops.ema.progress import MAX_AVERAGES
from torchfast.ops.optim.moments import FLOAT32, MomentFormat, compute_dtype
from torchfast.ops.optim.record import FACTOR, host_can_read, skip_flag
from torchfast.ops.optim.rules import History, Rule
from torchfast.ops.optim.rules.rule import times

_EXACT_STEPS = 2**24  # from here on, adding 1 no longer changes a float32
_WEIGHT_STREAM, *_MOMENT_STREAMS = range(MAX_AVERAGES, MAX_AVERAGES + 3)  # after the averages'
_LARGEST = torch.finfo(torch.float32).max


class Parameter(NamedTuple):
    """A parameter, or this rank's shard of it, and its optimizer state."""

    weights: Tensor
    moments: tuple[Tensor, ...]  # as they are stored
    steps: Tensor | None  # these two are those of `History`
    started: Tensor | None
    group: int
    position: int  # among the optimizer's parameters; it gives each its own rounding noise
    format: MomentFormat = FLOAT32
    gradient_dtype: torch.dtype | None = None  # what the kernels expect; None leaves it to torch
    rows: Tensor | None = None  # NorMuon's state


def is_rounded_stochastically(weights: Tensor, format: MomentFormat) -> bool:
    """True if weights or moments have 16 bits. Their rounding noise is seeded by a step count."""
    return weights.itemsize == 2 or format.is_rounded


def can_step_rows(weights: Tensor, gradient: Tensor, rule: Rule) -> bool:
    is_ordinary = weights.is_floating_point() and memory.is_plain(weights)
    return gradient.is_sparse and gradient.sparse_dim() > 0 and rule.steps_only_rows and is_ordinary


def step_(parameter: Parameter, gradient: Tensor, rule: Rule, record: Tensor) -> None:
    """Applies one step of the optimizer formula `rule` to a parameter and its state, in pure torch.

    The tensor `record` holds the factor that unscales and clips the gradient, and a skip flag. If
    that is set, no value changes.
    """
    taken = skip_flag(record) == 0
    is_known = host_can_read(record)
    if is_known and not taken:
        return

    def chosen(new: Tensor, old: Tensor) -> Tensor:
        return new if is_known else torch.where(taken, new, old)

    weights, moments, steps, started = parameter[:4]
    needs_noise = is_rounded_stochastically(weights, parameter.format)
    history = History(
        None if steps is None else _counted(steps, needs_noise),
        None if started is None else started.clone(),
    )
    factor = -record[FACTOR] if rule.maximize else record[FACTOR]

    def stepped(
        weights: Tensor, gradient: Tensor, stored: Sequence[Tensor], rows: _Rows | None = None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Returns the weights and moments after the optimizer step, in their stored dtypes.

        `stored` has the old moments. If `rows` is given, all tensors hold only those rows.
        """
        promoted = compute_dtype(weights)
        loaded = parameter.format.load(stored, promoted)
        new = rule.apply(
            weights.to(promoted), times(factor, gradient.to(promoted)), loaded, history
        )
        if not needs_noise:
            return new[0].to(weights.dtype), new[1]
        places = rounding.places_in(weights) if rows is None else rows.places
        return _rounded(parameter, *new, history, places)

    by_rows = can_step_rows(weights, gradient, rule) and all(m.is_sparse for m in moments)
    if by_rows and not moments and weights.itemsize >= 4:
        # Adding in place loses the fewest updates of Hogwild's other workers.
        change = gradient.coalesce() * (factor * rule.lr).to(weights.dtype)
        change.values().masked_fill_(~taken, 0)
        weights.sub_(change)
    elif by_rows:
        rows = _Rows(weights, [gradient, *moments])
        old = weights[rows.index]
        new, new_moments = stepped(old, rows.values[0], rows.values[1:], rows)
        weights[rows.index] = chosen(new, old)
        for moment, values, before in zip(moments, new_moments, rows.values[1:], strict=True):
            moment.copy_(rows.sparse(chosen(values, before)))
    else:
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        if weights.is_complex():
            weights, gradient, *real = (_as_real(t) for t in (weights, gradient, *moments))
            moments = tuple(real)
        new, new_moments = stepped(weights, gradient, moments)
        for target, values in zip((weights, *moments), (new, *new_moments), strict=True):
            target.copy_(chosen(values, target))
    for counter, value in zip((steps, started), history, strict=True):
        if counter is not None and value is not None:
            counter.copy_(chosen(value, counter))


def _counted(steps: Tensor, needs_noise: bool) -> Tensor:
    """Returns the float32 step count `steps` plus 1.

    From 2^24 on, adding 1 has no effect. The count then stays, or, if it seeds stochastic rounding
    (`needs_noise`), advances to the next float.
    """
    following = steps.nextafter(torch.full_like(steps, _LARGEST)) if needs_noise else steps
    return torch.where(steps < _EXACT_STEPS, steps + 1, following)


def _rounded(
    parameter: Parameter,
    weights: Tensor,
    moments: Sequence[Tensor],
    history: History,
    places: Tensor,
) -> tuple[Tensor, Sequence[Tensor]]:
    """Returns new `weights` and `moments` rounded to the dtypes in which `parameter` stores them.

    Rounding to 16 bits is stochastic. Its noise depends on the step count in `history`, and on
    `places`, the elements' offsets in memory.
    """
    assert history.steps is not None
    is_exact = history.steps <= _EXACT_STEPS
    seed = torch.where(is_exact, history.steps.int(), history.steps.view(torch.int32))
    salt, dtype = parameter.position, parameter.weights.dtype
    if parameter.format.is_rounded:
        keys = [rounding.noise_key(0, salt, stream) for stream in _MOMENT_STREAMS[: len(moments)]]
        noise = [rounding.moment_noise(places, seed, key) for key in keys]
        moments = parameter.format.store(moments, noise)
    if dtype.itemsize > 2:
        return weights.to(dtype), moments
    of_weights = rounding.weight_noise(places, rounding.noise_key(seed, salt, _WEIGHT_STREAM))
    return rounding.round_stochastically(weights, dtype, of_weights), moments


class _Rows:
    """The union of the rows of `weights` that occur in some sparse tensors.

    Attributes:
        index: Selects those rows.
        values: Each tensor's values in those rows.
    """

    def __init__(self, weights: Tensor, tensors: Sequence[Tensor]) -> None:
        self._weights, parts = weights, [tensor.coalesce() for tensor in tensors]
        self._indices, self.values = parts[0].indices(), [parts[0].values()]
        if len(parts) > 1:
            named = torch.cat([part.indices() for part in parts], 1)
            sizes = weights.shape[: len(named)]
            numbers = sum(i * sizes[axis + 1 :].numel() for axis, i in enumerate(named))
            distinct, rows = torch.unique(numbers, return_inverse=True)
            self._indices = named.new_empty(len(named), len(distinct))
            self._indices[:, rows] = named
            self.values = []
            for part, own in zip(parts, rows.split([len(p.values()) for p in parts]), strict=True):
                zeros = part.values().new_zeros(len(distinct), *weights.shape[len(named) :])
                self.values.append(zeros.index_copy_(0, own, part.values()))
        self.index = tuple(self._indices)

    @property
    def places(self) -> Tensor:
        """The memory offset of each selected element within the weights."""
        strides, rank = memory.dense_strides(self._weights), len(self.index)
        places: Tensor = sum(i * stride for i, stride in zip(self.index, strides, strict=False))  # type: ignore[assignment]
        for size, stride in zip(self._weights.shape[rank:], strides[rank:], strict=True):
            places = places[..., None] + stride * torch.arange(size, device=places.device)
        return places.int()

    def sparse(self, values: Tensor) -> Tensor:
        return torch.sparse_coo_tensor(
            *(self._indices, values, self._weights.shape),
            device=values.device,
            is_coalesced=True,
            check_invariants=False,
        )


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj())
