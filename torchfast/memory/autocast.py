"""Applies CUDA's rules for autocast to CPU tensors. A test compares them with torch's own."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchfast.common._internals import operands, tree_map_only
from torchfast.memory.internals import has_autocast_rule

# Functions for which CUDA has a rule and the CPU has none, by the dtype to which it casts.
_FLOAT32 = set(
    """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 pow __pow__ __rpow__ square reciprocal
    rsqrt __rtruediv__ __rdiv__ sinh tan softplus layer_norm group_norm cosine_similarity dist pdist
    renorm logsumexp softmax softmin log_softmax cumsum cumprod interpolate
    """.split()  # noqa: SIM905
    + ["rms_norm"] * has_autocast_rule("rms_norm", "cuda")
)
_LOW_PRECISION = {"addmv", "addr", "mv", "einsum", "multi_dot", "linalg_multi_dot", "convolution"}
_WIDEST = {"addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sample"}
_WIDEST |= {"index_put", "tensordot", "scatter_add"}
_FLOAT32_RESULT = {"sum", "prod", "norm", "linalg_vector_norm", "linalg_matrix_norm"}
# These reach, under another name, an operator for which only the CPU has a rule.
_NO_RULE = {"pad", "grid_sample", "concat", "concatenate"}


def with_cudas_casts(func: Any, name: str, args: Any, kwargs: Any) -> tuple[Any, Any, bool]:
    """Casts the CPU arguments of the torch function `func` as autocast would on CUDA.

    Returns `args`, `kwargs`, and whether the CPU's own autocast must be off for the call.
    """
    if name in _FLOAT32_RESULT and _is_cast(args[0]) and kwargs.get("dtype") is None:
        return args, kwargs | {"dtype": torch.float32}, True
    dtype = None
    if name in _FLOAT32 and kwargs.get("dtype") is None:
        dtype = torch.float32
    elif name in _LOW_PRECISION or func is F.scaled_dot_product_attention:
        dtype = torch.get_autocast_dtype("cpu")
    elif name in _WIDEST and any(each.dtype == torch.float32 for each in operands(*args)):
        dtype = torch.float32
    if dtype is not None:
        args, kwargs = tree_map_only(
            Tensor, lambda each: each.to(dtype) if _is_cast(each) else each, (args, kwargs)
        )
    is_only_the_cpus = has_autocast_rule(name, "cpu") and not has_autocast_rule(name, "cuda")
    return args, kwargs, is_only_the_cpus or name in _NO_RULE


def _is_cast(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize <= 4


def cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Computes `F.cross_entropy` on CPU tensors with the dtypes that CUDA's autocast uses.

    On CUDA the log-softmax keeps the input's dtype, and only `nll_loss` runs in float32.
    """
    axis, smoothing = int(input.ndim > 1), options.pop("label_smoothing")
    if target.is_floating_point():
        with torch.autocast("cpu", enabled=False):
            return F.cross_entropy(input, target, **options, label_smoothing=smoothing).float()
    scores = input.log_softmax(axis, dtype=input.dtype)
    loss = F.nll_loss(scores, target, **options)
    if not smoothing:
        return loss
    uniform = -scores.mean(axis, dtype=torch.float32)
    return loss.lerp(uniform if loss.ndim else uniform.mean(), smoothing)


def normalize(input: Tensor, p: float, dim: Any, eps: float, out: Any = None) -> Tensor:
    return input / input.norm(p, dim, keepdim=True, dtype=torch.float32).clamp_min(eps)


COMPOSITES: dict[Any, Any] = {F.cross_entropy: cross_entropy, F.normalize: normalize}
