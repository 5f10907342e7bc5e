"""The rules that a count assumes for CUDA's autocast, against torch's own on fake CUDA tensors."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

from torchfast.dry_run.on_cpu import CpuRun
from torchfast.dry_run.stand_ins import _Unrecorded
from torchfast.memory.kernels import CudaFunctions

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")

UNARY = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 square reciprocal rsqrt sinh tan sqrt sin
    tanh sigmoid abs sum prod mean std var norm trace
""".split()  # noqa: SIM905


def volume(x):
    return x.view(2, 2, 4, 4, 4)


def image(x):
    return x.view(2, 2, 8, 8)


def classes(x):
    return torch.zeros(16, dtype=torch.long, device=x.device)


CALLS = {name: getattr(torch, name) for name in UNARY} | {
    "pow": lambda x: x**2,
    "number over": lambda x: 1 / x,
    "softmax": lambda x: x.softmax(1),
    "softmax with a dtype": lambda x: x.softmax(1, dtype=torch.bfloat16),
    "log_softmax": lambda x: F.log_softmax(x, 1),
    "logsumexp": lambda x: x.logsumexp(1),
    "cumsum": lambda x: x.cumsum(1),
    "softplus": F.softplus,
    "gelu": F.gelu,
    "normalize": F.normalize,
    "vector_norm": torch.linalg.vector_norm,
    "layer_norm": lambda x: F.layer_norm(x, (16,)),
    "rms_norm": lambda x: F.rms_norm(x, (16,)),
    "group_norm": lambda x: F.group_norm(image(x), 1),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x),
    "cross_entropy": lambda x: F.cross_entropy(x, classes(x)),
    "smoothed cross_entropy": lambda x: F.cross_entropy(x, classes(x), label_smoothing=0.1),
    "soft cross_entropy": lambda x: F.cross_entropy(x, x.detach()),
    "nll_loss": lambda x: F.nll_loss(x, classes(x)),
    "mse_loss": lambda x: F.mse_loss(x, x),
    "reflection": lambda x: F.pad(image(x), (1,) * 4, "reflect"),
    "replication": lambda x: F.pad(image(x), (1,) * 4, "replicate"),
    "max_pool3d": lambda x: F.max_pool3d(volume(x), 2),
    "avg_pool3d": lambda x: F.avg_pool3d(volume(x), 2),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(volume(x), 2),
    "nearest": lambda x: F.interpolate(image(x), scale_factor=2),
    "bilinear": lambda x: F.interpolate(image(x), scale_factor=2, mode="bilinear"),
    "grid_sample": lambda x: F.grid_sample(image(x), x.view(2, 8, 8, 2)),
    "einsum": lambda x: torch.einsum("ab,bc->ac", x.float(), x.float()),
    "mv": lambda x: torch.mv(x.float(), x.float().mean(0)),
    "addcmul": lambda x: torch.addcmul(x, x.float(), x),
    "cat": lambda x: torch.cat([x, x]),
}


def dtype_and_saved_bytes(call, device):
    saved = {}

    def pack(tensor):
        saved[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    x = torch.ones(16, 16, dtype=torch.bfloat16, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return call(x).dtype, sum(each.nbytes() for each in saved.values())


@pytest.mark.parametrize("name", CALLS)
def test_the_dtype_and_what_is_saved(name):
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.set_autocast_enabled("cuda", True)  # torch.autocast refuses without a GPU
    try:
        with FakeTensorMode():
            dtype, size = dtype_and_saved_bytes(CALLS[name], "cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
    with _Unrecorded(run := CpuRun()), CudaFunctions(run), torch.autocast("cpu", torch.bfloat16):
        assert dtype_and_saved_bytes(CALLS[name], "cpu") == (dtype, pytest.approx(size, abs=64))
