"""MPS and ROCm, each imitated on the CPU by one fact about it."""

import copy
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import conv_net, perturb, snapshot, unchanged
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torchfast
from torchfast.ops import backends, memory
from torchfast.ops.optim.muon.iteration import product_dtype
from torchfast.ops.optim.rules.muon import MatrixOptions

aten = torch.ops.aten


@pytest.fixture
def handles(monkeypatch):
    """On MPS, `data_ptr` is the address of a small object that stands for the storage."""
    known, count = weakref.WeakKeyDictionary(), itertools.count()

    def handle(storage):
        return known.setdefault(storage, 2**32 + 64 * next(count))

    def data_ptr(tensor):
        return handle(tensor.untyped_storage()) + tensor.storage_offset() * tensor.itemsize

    monkeypatch.setattr(torch.UntypedStorage, "data_ptr", handle)
    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    with torchfast.use_backend("torch"):
        yield


def test_handles_tell_overlap_only_within_a_storage(handles):
    first, second = torch.zeros(1000), torch.zeros(1000)
    assert list(memory.overlapping([first, second[:500], second[500:], first[999:]])) == [[0, 3]]
    assert memory.identity(first[16:32]) != memory.identity(second[:16])


def test_a_model_with_handles_is_folded(handles):
    model, x = conv_net("cpu").eval(), torch.randn(2, 3, 9, 9)
    expected = model(x)
    _, report = torchfast.fuse_model(model, (x,), inplace=True)
    assert not any(isinstance(each, nn.BatchNorm2d) for each in model.modules()), str(report)
    torch.testing.assert_close(model(x), expected)


class LosesWideningMoves(TorchFunctionMode):
    """One call that moves a tensor of `model` and casts it to float64 writes nothing."""

    def __init__(self, model):
        super().__init__()
        self.addresses = {tensor.data_ptr() for tensor in model.state_dict().values()}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = [*args[1:], *(kwargs or {}).values()]
        if func is torch.Tensor.to and args[0].data_ptr() in self.addresses:
            moves = any(isinstance(each, str | torch.device) for each in given)
            if moves and any(each is torch.float64 for each in given):
                return torch.zeros_like(result)
        return result


def test_a_float64_average_on_the_cpu_follows_the_model():
    model = nn.Linear(4, 4)
    with LosesWideningMoves(model), torchfast.use_backend("torch"):
        ema = torchfast.ModelEMA(model, 0.5, tau=0, device="cpu", dtype=torch.float64)
        ema.update()
    assert torch.equal(ema.ema.weight, model.weight.double())


def test_the_probe_of_a_layer_sees_its_real_weights():
    class WithAdapter(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) + F.conv2d(x, self.adapter)

    layer, bn = WithAdapter(4, 4, 1), nn.BatchNorm2d(4).eval()
    layer.adapter = nn.Parameter(torch.randn(4, 4, 1, 1))
    bn.running_var.uniform_(2, 9)
    with LosesWideningMoves(layer), pytest.raises(TypeError, match="not linear"):
        torchfast.fuse_pairs_([(layer, bn)])


class LosesProductsIntoViews(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = (kwargs or {}).get("out")
        is_product = func.overloadpacket in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
        if is_product and out is not None and out.nbytes < out.untyped_storage().nbytes():
            return out
        return func(*args, **(kwargs or {}))


def test_muon_writes_no_product_into_a_view_before_macos_15(monkeypatch):
    def stepped(model):
        for weight in model:
            weight.grad = weight.detach().sin()
        torchfast.optim.Muon(model, 0.1).step()
        return list(model)

    shapes = itertools.product((8, 40), repeat=2)
    model = nn.ParameterList(torch.randn(shape) for shape in shapes)
    with torchfast.use_backend("torch"):
        expected = stepped(copy.deepcopy(model))
        monkeypatch.setattr(backends, "can_write_into_views", lambda device: False)
        with LosesProductsIntoViews():
            torch.testing.assert_close(stepped(model), expected)


def test_an_ema_on_a_gpu_without_kernels_equals_the_kernels(monkeypatch):
    model = conv_net().to(memory_format=torch.channels_last)
    ema, expected = (torchfast.ModelEMA(model, 0.5, tau=0) for _ in range(2))
    for value, mode in (
        (torch.nan, torch.inference_mode),
        (torch.inf, torch.no_grad),
        (1, torch.no_grad),
    ):
        perturb(model)
        model[0].weight.data[0] = value
        with torchfast.use_backend("native"):
            expected.update()
        with monkeypatch.context() as patch, torchfast.use_backend("torch"), mode():
            patch.setattr(backends, "is_asynchronous", lambda device: True)
            ema.update()
    assert unchanged(ema.ema, snapshot(expected.ema))


@pytest.mark.parametrize(("hip", "dtype"), [(None, torch.float16), ("7.0", torch.bfloat16)])
def test_muons_products_avoid_float16_on_rocm(monkeypatch, hip, dtype):
    """The MI200 flushes float16's subnormal numbers in products."""
    monkeypatch.setattr(torch.version, "hip", hip)
    assert product_dtype(MatrixOptions((1, 1, 1), 5, 0), torch.empty(1, device="meta")) == dtype
