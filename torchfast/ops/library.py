"""The ops that run inside a training step, and their `torch.ops.torchfast` forms.

Eager calls skip the dispatcher. Under torch.compile they become one node that declares its
mutation. `torch.library.custom_op` would import torch._dynamo, so the low-level calls are used.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchfast.common import _checks
from torchfast.ops import backends, rnn
from torchfast.ops.ema import lists, progress
from torchfast.ops.ema.blend import LOW_PRECISION, EmaStep

_calls = itertools.count()


def ema_update_(
    averages: Iterable[Tensor], tensors: Iterable[Tensor], decay: float | Tensor
) -> None:
    """Does `average += (1 - decay) * (tensor - average)` for each pair, in one native call.

    An average keeps its bits where the tensor equals it or is NaN. A 16-bit average is rounded
    stochastically. A pair that is given twice, as tied weights are, is updated once.

        averages = [p.detach().clone() for p in model.parameters()]
        torchfast.ema_update_(averages, model.parameters(), 0.999)

    Args:
        averages: The tensors to update in place, of any floating-point dtypes.
        tensors: The new values, each with the shape of its average.
        decay: A number from 0 to 1, or a one-element tensor. 0 copies the tensors.
    """
    if isinstance(averages, Tensor) or isinstance(tensors, Tensor):
        raise TypeError("averages and tensors must be lists of tensors; write [tensor] for one")
    averages, tensors = list(averages), list(tensors)
    if not torch.compiler.is_compiling():
        return _ema_update_(averages, tensors, decay)
    lists.check_pairs(averages, tensors)
    if averages:
        # As a tensor, a decay that changes at every step does not cause a recompilation.
        scalar = torch.ones((), dtype=torch.float64, device="cpu") * decay
        ops = torch.ops.torchfast
        (ops.ema_update_capturable_ if scalar.is_cuda else ops.ema_update_)(
            averages, tensors, scalar
        )


def _ema_update_(averages: list[Tensor], tensors: list[Tensor], decay: float | Tensor) -> None:
    if isinstance(decay, Tensor) and decay.numel() != 1:
        raise ValueError(f"decay must be one number, not a tensor of {decay.numel()}")
    weight: float | Tensor
    if isinstance(decay, Tensor) and (decay.is_cuda or backends.capturing(decay.device)):
        weight = 1 - decay.detach().double()  # reading its value would synchronize
    else:
        weight = 1 - _checks.real(
            "decay", decay.item() if isinstance(decay, Tensor) else decay, 0, 1
        )
    noise = _noise_seed(averages)
    if isinstance(noise, Tensor) and not isinstance(weight, Tensor):
        weight = noise.new_full((), weight, dtype=torch.float64)
    if isinstance(weight, Tensor):
        step = EmaStep(noise=0, progress=progress.with_step(weight, noise))
    else:
        step = EmaStep([weight], int(noise))
    lists.update_lists_(averages, tensors, step)


def _noise_seed(averages: list[Any]) -> int | Tensor:
    """Returns a new seed for the stochastic rounding of the EMA tensors `averages`.

    It is a count of calls. A CUDA graph would freeze that, so while one is captured, 16-bit
    averages get a random tensor instead.
    """
    device = getattr(averages[0], "device", None) if averages else None
    is_captured = isinstance(device, torch.device) and backends.capturing(device)
    if is_captured and any(getattr(each, "dtype", None) in LOW_PRECISION for each in averages):
        return torch.randint(2**31, (), device=device)
    return next(_calls)


def add_tokens_(total: Tensor, lengths: Tensor) -> None:
    compiling = torch.compiler.is_compiling()
    (torch.ops.torchfast.add_tokens_ if compiling else rnn.add_tokens_)(total, lengths)


_library = torch.library.Library("torchfast", "DEF")
_EMA_ARGUMENTS = "(Tensor(a!)[] averages, Tensor[] tensors, Tensor decay) -> ()"
for _schema, _function, _tags in (
    # A CUDA graph would keep the first value of a decay that lies on the host.
    (f"ema_update_{_EMA_ARGUMENTS}", _ema_update_, [torch.Tag.cudagraph_unsafe]),
    (f"ema_update_capturable_{_EMA_ARGUMENTS}", _ema_update_, []),
    ("add_tokens_(Tensor(a!) total, Tensor lengths) -> ()", rnn.add_tokens_, []),
):
    _name = _library.define(_schema, tags=[torch.Tag.pt2_compliant_tag, *_tags])
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    _library.impl(_name, lambda *args: None, "Meta")
