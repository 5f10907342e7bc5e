"""A model that is fused for training, on other paths than its example's and beside other code."""

import copy
import gc
import pickle
import threading
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from conv_nets import Pair, images, loss_of, net, one_pass, results
from hypothesis import given
from hypothesis import strategies as st
from support import in_ranks, on_gloo_and_nccl
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import torchfast
from torchfast.common import _sharding

both_modes = pytest.mark.parametrize("training", [True, False])
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Squaring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 * ctx.saved_tensors[0]


def scripted(x):
    return torch.jit.CompilationUnit("def f(x):\n    return x.sin()\n").f(x)


def without_gradient(x):
    with torch.no_grad():
        return x.abs()


READERS = [
    lambda x: x,
    torch.sin,
    F.relu,
    F.silu,
    Squaring.apply,
    scripted,
    without_gradient,
    lambda x: torch.cat([x[:1], x]),
    lambda x: torch.tensor(x.detach().tolist()),
    lambda x: checkpoint(torch.cos, x, use_reentrant=True),
]
ACTIVATIONS = [lambda x: x, F.relu, partial(F.silu, inplace=True), F.gelu, torch.relu_, torch.tanh]


class Layers(nn.Module):
    """`path` gives each layer's activation, and further readers at four places in it."""

    def __init__(self, widths, path):
        super().__init__()
        pairs = zip((8, *widths), widths, strict=False)
        self.convs = nn.ModuleList(
            nn.Conv2d(a, b, 1 if b > a else 3, padding=int(b <= a), bias=b > 4) for a, b in pairs
        )
        self.norms, self.path = nn.ModuleList(map(nn.BatchNorm2d, widths)), path

    def forward(self, x):
        outputs = []
        for conv, norm, (activation, readers) in zip(
            self.convs, self.norms, self.path, strict=False
        ):

            def read(place, value, readers=readers):
                outputs.extend(READERS[i](value) * 1 for where, i in readers if where == place)

            read(0, y := conv(x))
            u = norm(y)
            read(1, y), read(2, u)
            x = ACTIVATIONS[activation](u)
            read(3, u)
        return x, outputs


def paths(most_readers):
    readers = st.lists(
        st.tuples(st.integers(0, 3), st.integers(0, len(READERS) - 1)), max_size=most_readers
    )
    return st.lists(
        st.tuples(st.integers(0, len(ACTIVATIONS) - 1), readers), min_size=3, max_size=3
    )


@given(
    widths=st.lists(st.sampled_from([2, 4, 8, 16]), min_size=1, max_size=3),
    example=paths(1),
    later=paths(2),
    keeps_activations=st.booleans(),
    modes=st.lists(st.booleans(), min_size=4, max_size=4),
    size=st.sampled_from([1, 3, 7]),
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_random_graphs_on_other_paths_sizes_and_modes(
    widths, example, later, keeps_activations, modes, size
):
    torch.manual_seed(0)
    pair = Pair(Layers(widths, example).train(modes[0]), images())
    later = [
        (a if keeps_activations else b, r) for (a, _), (b, r) in zip(example, later, strict=True)
    ]
    pair.x = pair.x[:, :, :size]
    for model in (pair.plain, pair.fused):
        model.path = later
        for norm, mode in zip(model.norms, modes[1:], strict=False):
            norm.train(mode)
    try:
        one_pass(copy.deepcopy(pair.plain), pair.x)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        pair.check()


@both_modes
@pytest.mark.parametrize("name", ["0.narrow", "0.first", "0.act", "0.widen", "0"])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_that_is_added_later_sees_values_and_gradients(kind, name, training):
    def run(model):
        seen = []

        def hook(module, inputs, outputs=None):
            tensor = inputs[0] if outputs is None or "backward" in kind else outputs
            seen.append(tensor.detach().clone())
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient: seen.append(gradient.clone()))

        with getattr(model.get_submodule(name), f"register_{kind}")(hook):
            return one_pass(model, pair.x), seen

    pair = Pair(net(nn.SiLU).train(training), images())
    pair.check(run)


class Keeping(nn.Sequential):
    keeps = False

    def forward(self, x):
        y = self[0](x)
        self.kept = y if self.keeps else None
        return self[1](y)


def test_a_value_that_the_model_keeps_is_that_of_its_pass():
    pair = Pair(Keeping(nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16)), images())
    for model in (pair.plain, pair.fused):
        model.keeps = True
        model(pair.x)
        model[0].weight.data.zero_()
    with pytest.raises(RuntimeError, match="fused this tensor away"):
        pair.fused.kept.retain_grad()
    torch.testing.assert_close(pair.fused.kept + 0, pair.plain.kept)


def twice(model, x):
    loss = loss_of(model(x))
    loss.backward(retain_graph=True), loss.backward()


def penalty(model, x):
    x = x.clone().requires_grad_()
    gradients = torch.autograd.grad(
        loss_of(model(model(x))), [x, *model.parameters()], create_graph=True
    )
    sum(each.square().sum() for each in gradients).backward()
    return gradients


def on_cpu(model, x):
    with torch.autograd.graph.save_on_cpu():
        return one_pass(model, x)


def in_blocks(model, x, **options):
    x = x.clone().requires_grad_()
    loss_of(out := model[1](checkpoint(model[0], x, **options))).backward()
    return out, x.grad


def inside(model, x, **options):
    model[0].forward = partial(checkpoint, partial(type(model[0]).forward, model[0]), **options)
    return one_pass(model, x)


def in_segments(model, x, segments):
    """The borders fall between a conv, its BatchNorm and its activation."""
    block = model[0]
    layers = [block.narrow, block.first, F.silu, block.widen, block.last, model[1]]
    model.forward = lambda x: checkpoint_sequential(layers, segments, x, use_reentrant=False)
    return one_pass(model, x)


def in_threads(model, x):
    found = []
    (thread := threading.Thread(target=lambda: found.append(one_pass(model, x)))).start()
    thread.join()
    return found[0]


def replicated(model, x):
    """As DataParallel does it: the copies share their attributes, and have other weights."""
    replica = model[0].narrow._replicate_for_data_parallel()
    replica.weight, replica.bias = model[0].narrow.weight * 2, None
    return replica(x)


USES = {
    "accumulation": lambda model, x: [one_pass(model, x * k) for k in (1, 2)],
    "two passes at once": lambda model, x: loss_of([model(x), model(x[:2, :, :2, :2])]).backward(),
    "retain_graph": twice,
    "double backward": penalty,
    "save_on_cpu": on_cpu,
    "checkpoint": partial(in_blocks, use_reentrant=False),
    "reentrant checkpoint": partial(in_blocks, use_reentrant=True),
    "checkpoint inside": partial(inside, use_reentrant=False),
    "reentrant checkpoint inside": partial(inside, use_reentrant=True),
    **{f"{n} segments": partial(in_segments, segments=n) for n in (2, 3, 6)},
    "one layer alone": lambda model, x: one_pass(model[0].narrow, x),
    "thread": in_threads,
    "replica": replicated,
    "jacobian": lambda model, x: torch.autograd.functional.jacobian(
        lambda x: model(x).sum((0, 2, 3)), x, vectorize=True
    ),
    "torch.func": lambda model, x: torch.func.grad(lambda x: loss_of(model.eval()(x)))(x),
    "compiled": lambda model, x: one_pass(
        torch.compile(model, backend="aot_eager", fullgraph=True), x
    ),
    "a compiled block": lambda model, x: (model[0].compile(backend="eager"), one_pass(model, x))[1],
}


@both_modes
@pytest.mark.parametrize("use", USES)
def test_beside_other_features_of_torch(use, training):
    torch.compiler.reset() if "compiled" in use else None
    pair = Pair(net(partial(nn.SiLU, inplace=True), bias=True).train(training), images())
    pair.check(lambda model: USES[use](model, pair.x))


@both_modes
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        lambda conv: setattr(conv, "padding_mode", "reflect"),
    ],
)
def test_parametrized_weights_and_other_padding(change, training):
    model = net(nn.SiLU)
    change(model[0].narrow), change(model[0].widen)
    assert None not in Pair(model.train(training), images()).check().methods


def test_a_scaler_skips_an_overflow_and_then_goes_on():
    model, x = Pair(net(nn.SiLU), images(dtype=torch.float32)).fused, images(dtype=torch.float32)
    optimizer, scaler = (
        torchfast.optim.SGD(model.parameters()),
        torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2**-20),
    )
    skipped = []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scaler.scale(loss_of(model(x).float())).backward()
        scaler.step(optimizer), scaler.update()
        skipped.append(bool(optimizer.skipped))
    assert skipped == [True, False] and all(p.isfinite().all() for p in model.parameters())


@both_modes
@pytest.mark.parametrize("edited", ["input", "activated", "weight"])
def test_editing_a_saved_tensor_raises_as_in_torch(edited, training):
    pair = Pair(net(nn.SiLU).train(training), images())
    for model in (pair.plain, pair.fused):
        tensors = {"input": pair.x.clone(), "weight": model[0].first.weight}
        with model[0].act.register_forward_hook(
            lambda *seen, to=tensors: to.update(activated=to.get("activated", seen[2]))
        ):
            loss = loss_of(model(tensors["input"]))
        tensors[edited].detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_write_through_data_in_the_example_is_not_recomputed_away():
    class Clamping(nn.Sequential):
        def forward(self, x):
            (z := self[2](self[1](self[0](x)))).data.clamp_(max=0.5)
            return self[3](z)

    layers = nn.Conv2d(8, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Conv2d(4, 4, 1)
    Pair(Clamping(*layers), images()).check()


def test_torch_raises_its_own_errors():
    pair = Pair(nn.Sequential(nn.Conv2d(8, 4, 1), nn.BatchNorm2d(4), nn.ReLU()), images())
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        pair.fused(pair.x[:1, :, :1, :1])
    with pytest.raises(RuntimeError, match="to have 8 channels"):
        pair.fused.eval()(pair.x[:, :3])
    pair.fused.train().load_state_dict(pair.plain.state_dict())
    pair.check()


@both_modes
def test_a_graph_without_a_backward_pass_is_freed_at_once(training):
    pair, kept = Pair(net(nn.SiLU).train(training), images()), []
    pair.fused[0].act.register_forward_hook(
        lambda *seen: kept.append(weakref.ref(seen[2].untyped_storage()))
    )
    gc.disable()
    try:
        kept.append(weakref.ref((x := pair.x.clone()).untyped_storage()))
        pair.fused(x)
        del x
        assert [each() for each in kept] == [None] * 3
    finally:
        gc.enable()


def test_copies_the_ema_and_a_pickle_compute_with_their_own_weights():
    pair = Pair(net(nn.SiLU).eval(), images())
    expected, ema = pair.plain(pair.x), torchfast.ModelEMA(pair.fused)
    copies = copy.deepcopy(pair.fused), ema.ema
    assert b"torchfast" not in pickle.dumps(pair.fused)
    pair.fused[1].widen.weight.data.zero_()
    torch.testing.assert_close([each(pair.x) for each in copies], [expected] * 2)


@pytest.mark.parametrize(
    "ship",
    [
        lambda model, x: torchfast.fuse_model(model, x)[0],
        lambda model, x: torchfast.fuse_model(model, x, inplace=True)[0],
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.jit.script(copy.deepcopy(model)),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
)
def test_it_ships_as_the_plain_model_does(ship):
    pair = Pair(net(nn.SiLU).eval(), images())
    torch.testing.assert_close(ship(pair.fused, pair.x)(pair.x), pair.plain(pair.x))


@pytest.mark.slow
def test_onnx():
    pytest.importorskip("onnxruntime")
    pair = Pair(net(nn.SiLU).eval(), images(dtype=torch.float32))
    [found] = torch.onnx.export(pair.fused, (pair.x,), verbose=False)(pair.x)
    torch.testing.assert_close(found, pair.plain(pair.x), atol=1e-4, rtol=1e-4)


def test_the_report_says_why_a_batch_norm_is_left():
    model = nn.ModuleDict({"used": net(), "unused": nn.BatchNorm2d(2)})
    model.forward = model.used.forward
    x = images(dtype=torch.float32)
    assert (
        torchfast.fuse_for_training_(model, x).layers[-1].reason == "the example does not call it"
    )
    model.used[0].widen.register_forward_hook(lambda *_: None)
    assert torchfast.fuse_for_training_(model, x).layers[1].method == "kernel"
    report = torchfast.fuse_for_training_(torch.compile(model, backend="eager"), x)
    assert {(layer.method, layer.reason[:21]) for layer in report.layers} == {
        (None, "the model is compiled")
    }


def test_gradients_arrive_layer_by_layer():
    pair, order = Pair(net(nn.SiLU).eval(), images()), []
    pair.fused[0].register_forward_hook(
        lambda *seen: seen[2].register_hook(lambda _: order.append("block 0")) and None
    )
    for parameter in pair.fused[1].parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: order.append("block 1"))
    one_pass(pair.fused, pair.x)
    assert order == ["block 1"] * 6 + ["block 0"]


def on_two_ranks(device):
    def sharded(model):
        for part in (model[0].widen, *model, model):
            fully_shard(part, mesh=dist.device_mesh.init_device_mesh(device, (2,)))
        return model

    for training in (True, False):
        for wrap in (nn.parallel.DistributedDataParallel, sharded):
            torch.manual_seed(0)
            pair = Pair(net(nn.SiLU).train(training), images(device=device) + dist.get_rank())
            found = [
                results(wrap(each), lambda model, x=pair.x: one_pass(model, x))
                for each in (pair.fused, pair.plain)
            ]
            torch.testing.assert_close(
                *([list(map(_sharding.whole, kind)) for kind in each] for each in found)
            )

    if device == "cuda":  # torch synchronizes BatchNorms only there
        pair = Pair(nn.SyncBatchNorm.convert_sync_batchnorm(net()), images(device=device)).check()
        assert "synchronized" in pair.report.layers[0].reason


@on_gloo_and_nccl
def test_under_ddp_and_fsdp2(device_type):
    in_ranks(2, on_two_ranks, device_type, device_type=device_type)


def test_a_sync_batch_norm_without_other_ranks_is_fused():
    assert (
        None not in Pair(nn.SyncBatchNorm.convert_sync_batchnorm(net()), images()).check().methods
    )


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_inside_a_torchvision_detector(frozen):
    torchvision = pytest.importorskip("torchvision")
    detection, norm = (
        torchvision.models.detection,
        torchvision.ops.FrozenBatchNorm2d if frozen else nn.BatchNorm2d,
    )
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=norm
    )
    few = {"rpn_post_nms_top_n_train": 8, "box_batch_size_per_image": 8}
    plain = detection.FasterRCNN(backbone, 2, min_size=128, max_size=128, **few).double()
    target = {"boxes": torch.tensor([[9.0, 9, 70, 80]]).double(), "labels": torch.tensor([1])}
    fused, batch = copy.deepcopy(plain), (list(torch.rand(2, 3, 128, 128).double()), [target] * 2)
    assert any(layer.method for layer in torchfast.fuse_for_training_(fused, batch).layers)

    def run(model):
        sum((losses := model(*batch)).values()).backward()
        return losses

    torch.testing.assert_close(results(fused, run), results(plain, run), atol=1e-9, rtol=1e-9)


class Scripted(nn.Module):
    """Its forward is the function that it is given."""

    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.BatchNorm2d(8)
        self.conv, self.skip, self.last = nn.Conv2d(4, 8, 1), nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 1)
        nn.init.normal_(self.norm.running_mean), nn.init.normal_(self.norm.weight)

    def forward(self, x):
        return self.function(self, self.norm(self.conv(x)), x)


def edited_then_checkpointed(model, y, x):
    F.silu(y, inplace=True)
    y.add_(model.skip(x))
    return checkpoint(model.last, y, use_reentrant=True)


def with_a_gradient_hook(model, y, x):
    (y := F.silu(y)).register_hook(lambda gradient: 2 * gradient)
    return model.last(y)


def with_an_inner_gradient(model, y, x):
    return model.last(torch.func.grad(lambda z: z.sin().sum())(F.silu(y)))


def scripted_pair(function, training):
    return Pair(Scripted(function).double().train(training), torch.randn(3, 4, 6, 6).double())


@both_modes
@pytest.mark.parametrize(
    "function", [edited_then_checkpointed, with_a_gradient_hook, with_an_inner_gradient]
)
def test_forwards_that_use_autograd_themselves(function, training):
    scripted_pair(function, training).check()


@both_modes
def test_a_later_hook_that_writes_through_data(training):
    pair = scripted_pair(lambda model, y, x: model.last(y), training)
    for model in (pair.plain, pair.fused):
        model.norm.register_forward_hook(lambda _, __, y: (y.data.mul_(0.5), None)[1])
    pair.check()


def test_an_edit_through_a_view_before_a_custom_function_is_refused():
    def edited(model, y, x):
        y[:, :4].mul_(3)
        return Squaring.apply(y)

    pair = scripted_pair(lambda model, y, x: F.silu(y), True)
    pair.fused.function = edited
    with pytest.raises(RuntimeError, match="edited through a view"):
        pair.fused(pair.x)


def test_a_model_of_its_own_class_compiles_as_one_graph():
    torch.compiler.reset()
    pair = scripted_pair(lambda model, y, x: model.last(F.silu(y)), True)
    pair.check(
        lambda model: one_pass(torch.compile(model, backend="eager", fullgraph=True), pair.x)
    )


def test_a_fused_model_is_freed_without_the_garbage_collector():
    model = net(nn.SiLU).double()
    report, weight = torchfast.fuse_for_training_(model, images()), weakref.ref(model[0].widen)
    gc.collect(), gc.disable()
    try:
        del model
        assert weight() is None and report.layers
    finally:
        gc.enable()
