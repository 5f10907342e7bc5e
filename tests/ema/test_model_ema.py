import copy
import io
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Wrapped, conv_net, perturb, run_python, same_bits, snapshot, unchanged
from torch import nn
from torch.nn.utils import parametrizations, prune

import torchfast
from torchfast import ModelEMA
from torchfast.ops import backends, internals, loader


def assert_next_update_is_right(ema, model, plain=None):
    """Against float64, by state_dict names. `plain` is the model without its wrappers."""
    plain = plain or model
    perturb(plain)
    before, decay = snapshot(ema.ema), ema.decay(ema.updates + 1)
    ema.update(model)
    for name, source in plain.state_dict().items():
        found = ema.ema.state_dict()[name]
        if source.is_floating_point():
            assert found.itemsize >= 4
            expected = decay * before[name].double() + (1 - decay) * source.double()
            torch.testing.assert_close(found.double(), expected, rtol=1e-6, atol=1e-6, msg=name)
        else:
            assert torch.equal(found, source)


def constant(value, dtype=torch.float32):
    layer = nn.Linear(3, 3, bias=False, dtype=dtype)
    nn.init.constant_(layer.weight, value)
    return layer


def test_it_follows_the_ramp_and_counts_first(device):
    model = conv_net(device)
    ema = ModelEMA(model, decay=0.99, tau=3, updates=2)
    assert ema.decay(3) == pytest.approx(0.99 * (1 - math.exp(-1)))
    for _ in range(3):
        assert_next_update_is_right(ema, model)
    ema.update()
    assert ema.updates == 6
    assert ModelEMA(model, 0.5, tau=0).decay(1) == 0.5


def test_the_copy_is_plain_and_the_model_is_untouched(device):
    model = conv_net(device)
    model(torch.randn(2, 3, 8, 8, device=device)).sum().backward()
    before = snapshot(model)
    ema = ModelEMA(model)
    ema.update()
    assert unchanged(model, before) and model.training
    assert all(p.requires_grad for p in model.parameters())
    assert not any(module.training for module in ema.ema.modules())
    assert not any(p.requires_grad or p.grad is not None for p in ema.ema.parameters())
    assert b"torchfast" not in pickle.dumps(ema.ema)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_averaged_in_float32_also_after_loading(device, dtype):
    model = constant(1.0, dtype).to(device)
    ema = ModelEMA(model, 0.9999, tau=0)
    ema.load_state_dict(ema.state_dict() | {"ema": model.state_dict()})
    nn.init.constant_(model.weight, 1.5)
    for _ in range(1000):
        ema.update()
    assert ema.ema.weight.dtype == torch.float32
    assert ema.ema.weight[0, 0].item() == pytest.approx(1.0476, abs=1e-4)


@pytest.mark.parametrize("tie", ["parameter", "module", "memory"])
def test_tied_weights_move_once(device, tie):
    model = nn.Sequential(constant(0.0), constant(0.0)).to(device)
    if tie == "module":
        model[1] = model[0]
    else:
        model[1].weight = model[0].weight if tie == "parameter" else nn.Parameter(model[0].weight)
    ema = ModelEMA(model, 0.9, tau=0)
    nn.init.ones_(model[0].weight)
    ema.update()
    assert [layer.weight[0, 0].item() for layer in ema.ema] == pytest.approx([0.1, 0.1])
    assert (ema.ema[0].weight is ema.ema[1].weight) == (tie != "memory")


def test_weights_that_are_untied_later_get_separate_averages(device):
    model = nn.Sequential(constant(0.0), constant(0.0)).to(device)
    model[1].weight = model[0].weight
    ema = ModelEMA(model, 0.9, tau=0)
    model[1].weight = nn.Parameter(torch.ones(3, 3, device=device))
    assert_next_update_is_right(ema, model)


def test_each_kind_of_buffer(device):
    model = nn.Module()
    for name, dtype in [("real", torch.float32), ("count", torch.int64), ("flag", torch.bool)]:
        model.register_buffer(name, torch.zeros(2, dtype=dtype, device=device))
    model.register_buffer("cache", torch.zeros(2, device=device), persistent=False)
    model.register_buffer("nothing", None)
    model.register_buffer("grid", torch.arange(3.0, device=device).expand(2, 3))
    ema = ModelEMA(model, 0.75, tau=0)
    for buffer in (model.real, model.flag, model.cache):
        buffer.fill_(1)
    model.count.fill_(2**62 + 1)
    ema.update()
    found = [
        getattr(ema.ema, name)[0].tolist() for name in ("real", "count", "flag", "cache", "grid")
    ]
    assert found == [0.25, 2**62 + 1, True, 0, [0, 1, 2]]


@pytest.mark.parametrize("shape", [(4,), (4, 4), (100, 100)])
@pytest.mark.parametrize("special", [-math.inf, -0.0])
def test_masks_and_frozen_weights_keep_their_bits(device, shape, special):
    model = nn.Module()
    model.register_buffer("mask", torch.full(shape, special, device=device))
    model.register_buffer("later", torch.ones(shape, device=device))
    ema = ModelEMA(model, tau=2)
    ema.update()
    model.later.fill_(special)
    ema.ema.load_state_dict(model.state_dict())
    for _ in range(3):
        ema.update()
    assert unchanged(ema.ema, model.state_dict())


def test_a_buffer_that_becomes_a_mask_stays_one(device):
    model = nn.Module()
    model.register_buffer("mask", torch.zeros(100, 100, device=device))
    ema = ModelEMA(model, tau=2)
    ema.update()
    model.mask[0] = -math.inf
    for _ in range(3):
        ema.update()
    assert same_bits(ema.ema.mask, model.mask)


def test_wrappers_at_any_depth_pair_up_by_name(device, process_group):
    plain = nn.Sequential(conv_net(device), nn.Conv2d(2, 2, 1, device=device))
    inner = nn.Sequential(torch.compile(nn.DataParallel(plain[0])), plain[1])
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(inner))
    for first, second in [(wrapped, plain), (plain, wrapped)]:
        ema = ModelEMA(first, 0.5, tau=0)
        assert list(ema.ema.state_dict()) == list(plain.state_dict())
        assert type(pickle.loads(pickle.dumps(ema.ema))[0]) is nn.Sequential
        assert_next_update_is_right(ema, second, plain)


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_an_infinite_average_takes_the_source(device, shape):
    model = nn.Module()
    model.register_buffer("minimum", torch.full(shape, math.inf, device=device))
    ema = ModelEMA(model, 0.5, tau=0)
    for value in (4, 2):
        model.minimum.fill_(value)
        ema.update()
    assert (ema.ema.minimum == 3).all()


def test_the_average_is_refused_as_its_own_model():
    ema = ModelEMA(conv_net())
    with pytest.raises(ValueError, match="both the model and the average"):
        ema.update(ema.ema)


def test_a_child_that_is_merely_called_module_is_kept():
    model = nn.ModuleDict({"module": nn.Linear(1, 1)})
    assert list(ModelEMA(model).ema.state_dict()) == ["module.weight", "module.bias"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.append(nn.Linear(1, 1)), "not in the average: 4.weight, 4.bias"),
        (lambda m: m.pop(3), "missing: 3.weight"),
        (lambda m: m[2].register_buffer("new", torch.ones(1)), "not in the average: 2.new"),
        (lambda m: setattr(m[0].bias, "data", m[0].bias.data[:1]), r"0.bias \(float \(1,\)"),
        (lambda m: prune.identity(m[0], "weight"), "missing: 0.weight"),
        (lambda m: m[3].weight.untyped_storage().resize_(0), "storage of 3.weight was freed"),
    ],
)
def test_a_model_that_no_longer_fits_raises_and_changes_nothing(device, edit, message):
    model = conv_net(device)
    ema = ModelEMA(model, 0.5, tau=0)
    ema.update()
    before = snapshot(ema.ema)
    perturb(model)
    edit(model)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            ema.update()
    assert unchanged(ema.ema, before) and ema.updates == 1


def swap_layer(model, ema):
    model[3] = copy.deepcopy(model[3])


def replace_the_table_of_children(model, ema):
    model._modules = {**model._modules, "0": copy.deepcopy(model[0])}


def transpose_in_place(model, ema):
    model[0].weight.data = model[0].weight.data.transpose(2, 3)


def free_and_refill(model, ema):
    values, storage = model[0].bias.detach().clone(), model[0].bias.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    model[0].bias.data.copy_(values)


EDITS = {
    "buffer": lambda m, e: setattr(m[1], "running_mean", m[1].running_mean + 1),
    "data": lambda m, e: setattr(m[0].weight, "data", m[0].weight.data * 2),
    "parameter": lambda m, e: setattr(m[0], "bias", nn.Parameter(m[0].bias + 1)),
    "assign": lambda m, e: m.load_state_dict(snapshot(m), assign=True),
    "assign average": lambda m, e: e.ema.load_state_dict(snapshot(e.ema), assign=True),
    "alias the model": lambda m, e: e.ema.load_state_dict(m.state_dict(), assign=True),
    "share a buffer": lambda m, e: setattr(e.ema[1], "running_mean", m[1].running_mean),
    "swap": lambda m, e: torch.utils.swap_tensors(m[1].running_var, m[1].running_var + 1),
    "tie": lambda m, e: setattr(m[1], "bias", m[1].weight),
    "take the average's": lambda m, e: setattr(m[1], "running_var", e.ema[1].running_var[:]),
    "odd address": lambda m, e: setattr(m[1], "running_var", m[1].running_var.repeat(2)[1:5]),
    "channels last": lambda m, e: m.to(memory_format=torch.channels_last),
    "average channels last": lambda m, e: e.ema.to(memory_format=torch.channels_last),
    "half and back": lambda m, e: e.ema.half().float(),
    "half": lambda m, e: e.ema.half(),
    "model to bfloat16": lambda m, e: m.bfloat16(),
    "model to float64": lambda m, e: m.double(),
    "new average": lambda m, e: setattr(e, "ema", copy.deepcopy(e.ema)),
    **{
        edit.__name__: edit
        for edit in (swap_layer, replace_the_table_of_children, transpose_in_place, free_and_refill)
    },
}


def check_edits(device, names):
    model = conv_net(device)
    ema = ModelEMA(model, 0.7, tau=0)
    for name in names:
        assert_next_update_is_right(ema, model)
        EDITS[name](model, ema)
    assert_next_update_is_right(ema, model)
    if torchfast.backend(device) == "native":
        assert not ema._engine.cache.kernels.rest


@pytest.mark.parametrize("name", EDITS)
def test_the_update_after_an_edit_is_right(device, name):
    check_edits(device, [name])


@given(names=st.lists(st.sampled_from(list(EDITS)), max_size=5))
def test_the_updates_after_any_series_of_edits_are_right(device, names):
    check_edits(device, names)


def test_a_training_step_does_not_rebuild_the_plan(device):
    model = conv_net(device)
    ema, optimizer = ModelEMA(model), torch.optim.AdamW(model.parameters())
    plan = ema._engine.cache
    model(torch.randn(2, 3, 8, 8, device=device)).sum().backward()
    optimizer.step()
    ema.update(model.eval())
    assert ema._engine.cache is plan


@pytest.mark.parametrize("name", ["buffer", "data", "parameter", "assign", "cache", "ignored"])
def test_a_tensor_that_is_replaced_by_its_like_keeps_the_native_plan(device, name):
    model = conv_net(device)
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    model.register_buffer("ignored", torch.zeros(1, device=device))
    ema = ModelEMA(model, 0.7, tau=0, policy={"ignored": "ignore"})
    plan = ema._engine.cache
    for size in (2, 3):
        EDITS[name](model, ema) if name in EDITS else setattr(model, name, torch.zeros(size))
        expected = ema.ema[1].running_mean.lerp(model[1].running_mean, 0.3)
        ema.update()
        torch.testing.assert_close(ema.ema[1].running_mean, expected)
    assert (ema._engine.cache is plan) == (
        torchfast.backend(device) == "native" or name == "data" or name not in EDITS
    )


def test_a_cache_that_becomes_persistent_is_noticed(device):
    model = conv_net(device)
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    (ema := ModelEMA(model)).update()
    model.register_buffer("cache", torch.zeros(1))
    with pytest.raises(ValueError, match="not in the average: cache"):
        ema.update()


def test_backward_notices_the_update(device):
    ema = ModelEMA(nn.Linear(2, 2, device=device))
    loss = ema.ema(torch.ones(1, 2, device=device, requires_grad=True)).sum()
    ema.update()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_torch_without_the_shortcuts_gives_the_same_results(monkeypatch):
    loaded = loader.load_cpu()
    assert internals.torch_interface().shortcuts
    slow = loaded._replace(kernels=loaded.module.Device(internals.TorchInterface([])))
    monkeypatch.setattr(backends, "load_cpu", lambda: slow)
    with torchfast.use_backend("native"):
        check_edits(backends.CPU, list(EDITS))
        test_backward_notices_the_update(backends.CPU)


def test_an_update_allocates_no_tensor_memory(device):
    ema = ModelEMA(conv_net(device))
    ema.update()
    with torch.profiler.profile(profile_memory=True) as profile:
        ema.update()
    used = [e.cpu_memory_usage + e.device_memory_usage for e in profile.events()]
    # The twin's scalars become tensors of 8 bytes.
    assert max(used, default=0) <= (0 if torchfast.backend(device) == "native" else 16)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_models_with_computed_weights_are_copied(device, wrap):
    model, x = wrap(nn.Linear(3, 3, device=device)), torch.randn(2, 3, device=device)
    model.kept = [model(x)]
    ema = ModelEMA(model, 0, tau=0)
    assert_next_update_is_right(ema, model)
    torch.testing.assert_close(ema.ema(x), model(x))


def test_a_tensor_subclass_is_averaged_through_torch(device):
    model = nn.Linear(2, 2, device=device)
    model.register_buffer("odd", Wrapped(torch.zeros(2, device=device)))
    ema = ModelEMA(model, 0.75, tau=0)
    model.odd.inner.fill_(1)
    ema.update()
    assert ema.ema.odd.inner.tolist() == [0.25, 0.25]


def test_it_works_across_inference_mode(device):
    model = conv_net(device)
    with torch.inference_mode():
        ema = ModelEMA(model, 0.5, tau=0)
        ema.update()
        ema.ema.half().float()
    assert_next_update_is_right(ema, model)


def test_an_update_inside_a_compiled_step(device):
    model = constant(0.0).to(device)
    ema = ModelEMA(model, 0.5, tau=0)

    @torch.compile(backend="eager")
    def step():
        model.weight.data.fill_(1)
        ema.update(model)

    step(), step()
    assert (ema.updates, ema.ema.weight[0, 0]) == (2, 0.75)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_fork_after_a_large_update_does_not_hang(backend):
    output = run_python(
        """
        import os, signal, torch, torchfast
        torch.set_num_threads(2)
        model = torch.nn.Linear(2000, 2000)
        torch.nn.init.zeros_(model.weight)
        ema = torchfast.ModelEMA(model, 0.5, tau=0)
        torch.nn.init.ones_(model.weight)
        ema.update()
        if os.fork() == 0:
            signal.alarm(30)
            ema.update()
            print(ema.ema.weight[-1, -1].item(), flush=True)
            os._exit(0)
        os.wait()
        """,
        TORCHFAST_BACKEND=backend,
    )
    assert output.strip() == "0.75"


def test_update_attr_copies_public_attributes_and_keeps_eval_mode():
    model = conv_net()
    ema = ModelEMA(model)
    model.names, model.stride, model._private, model.reducer = ["cat"], 32, 1, object()
    ema.update_attr(nn.DataParallel(model), include=["names"])
    assert ema.ema.names == ["cat"] and not hasattr(ema.ema, "stride")
    ema.update_attr(nn.DataParallel(model))
    assert ema.ema.stride == 32 and not ema.ema.training
    assert not any(hasattr(ema.ema, name) for name in ("_private", "reducer", "device_ids"))


def test_a_saved_state_resumes_bit_for_bit(device):
    model, file = conv_net(device), io.BytesIO()
    ema, resumed = ModelEMA(model, tau=3), ModelEMA(conv_net(device), tau=3)
    assert_next_update_is_right(ema, model)
    torch.save(ema.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies = [resumed, copy.deepcopy(ema), pickle.loads(pickle.dumps(ema))]
    perturb(model)
    for each in (ema, *copies):
        each.update(model)
    assert all(each.updates == 2 and unchanged(each.ema, snapshot(ema.ema)) for each in copies)


def test_a_state_that_does_not_fit_changes_nothing():
    ema, state = ModelEMA(conv_net()), ModelEMA(conv_net(), updates=5).state_dict()
    before = snapshot(ema.ema)
    state["averages"][0]["3.weight"] = torch.zeros(1)
    with pytest.raises(ValueError, match=r"3\.weight"):
        ema.load_state_dict(state)
    with pytest.raises(ValueError, match="format"):
        ema.load_state_dict(state | {"format": 99})
    assert unchanged(ema.ema, before) and ema.updates == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ModelEMA(conv_net(), decay=1.5), "decay must be between 0 and 1"),
        (lambda: ModelEMA(conv_net(), tau=-1), "tau must be"),
        (lambda: ModelEMA(conv_net(), updates=-1), "updates must be at least 0"),
        (lambda: ModelEMA(conv_net().parameters()), "must be a torch.nn.Module"),
        (lambda: ModelEMA(nn.LazyLinear(2)), "weight is lazy"),
        (lambda: copy.deepcopy(ModelEMA(conv_net())).update(), r"call update\(model\)"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
