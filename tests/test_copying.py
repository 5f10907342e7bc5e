"""The copy of a model that ModelEMA and fuse_model make."""

import collections
import copy
import functools
import multiprocessing
import queue
import threading
from types import MethodType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import conv_net
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from torchfast import ModelEMA, fuse_model
from torchfast.common import _uncopyable
from torchfast.common._copying import copy_model, flatten_rnn_weights


def averaged(model):
    return ModelEMA(model).ema


def folded(model):
    return fuse_model(model, torch.randn(2, 3, 8, 8))[0]


@pytest.fixture(params=[averaged, folded])
def copy_of(request):
    return request.param


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Unpicklable(Holder):
    def __getstate__(self):
        raise TypeError("this cannot be pickled")


class Uncopyable(Holder):
    def __deepcopy__(self, memo):
        raise NotImplementedError


class CopiesItsParts(Holder):
    def __deepcopy__(self, memo):
        return CopiesItsParts(**copy.deepcopy(vars(self), memo))


class Slotted:
    __slots__ = "layer", "lock"

    def __init__(self, layer, lock):
        self.layer, self.lock = layer, lock


@pytest.mark.parametrize(
    "make",
    [
        threading.Lock,
        threading.Event,
        threading.local,
        multiprocessing.Lock,
        queue.Queue,
        Unpicklable,
        Uncopyable,
        lambda: nn.functional,
        lambda: (number for number in range(3)),
        lambda: Holder(lines=[], inner=Holder(lock=threading.RLock())),
    ],
)
def test_what_cannot_be_copied_is_shared_whole(copy_of, make):
    model = conv_net()
    model.thing = model[3].thing = make()
    model.notes = Holder(seen=[1])
    twin = copy_of(model)
    assert twin.thing is twin[3].thing is model.thing
    assert twin.notes.seen == [1] and twin.notes.seen is not model.notes.seen
    assert twin[3].weight.data_ptr() != model[3].weight.data_ptr()


def test_an_open_file_stays_open(copy_of, tmp_path):
    model = conv_net()
    with open(tmp_path / "log", "w") as model.log:
        copy_of(model).log.write("a")
        model.log.write("b")
    assert (tmp_path / "log").read_text() == "ab"


def test_sync_batch_norm_keeps_its_process_group(copy_of, process_group):
    group = dist.new_group([0])
    model = conv_net().append(nn.ReLU()).append(nn.SyncBatchNorm(2, process_group=group))
    assert copy_of(model)[-1].process_group is group


def test_containers_are_copied_around_what_is_shared(copy_of):
    model, lock = conv_net(), threading.Lock()
    model.nest = {"a": [(lock, [])], lock: collections.deque([{lock}])}
    model.nest["itself"] = model.nest
    model.options = SimpleNamespace(table=collections.OrderedDict(lock=lock))
    twin = copy_of(model)
    assert twin.nest["itself"] is twin.nest is not model.nest
    assert twin.nest["a"][0][0] is twin.options.table.pop("lock") is twin.nest[lock][0].pop()
    assert twin.nest["a"][0][1] is not model.nest["a"][0][1]
    assert model.options.table == {"lock": lock} and model.nest[lock][0] == {lock}


@pytest.mark.parametrize("kind", [Holder, Slotted, Unpicklable, Uncopyable, CopiesItsParts])
def test_an_object_that_holds_a_layer_gets_the_layer_of_the_copy(copy_of, kind):
    model = conv_net()
    model.outer = Holder(inner=kind(layer=model[3], lock=threading.Lock()), jobs=queue.Queue())
    twin = copy_of(model)
    assert type(twin.outer.inner) is kind and twin.outer.inner.layer is twin[3]
    assert twin.outer.inner.lock is model.outer.inner.lock and twin.outer.jobs is model.outer.jobs
    assert model.outer.inner.layer is model[3]


def test_other_ways_back_to_the_model_are_followed(copy_of):
    model, lock = conv_net(), threading.Lock()
    model.by_weight = Holder(lock=lock, weight=model[3].weight)
    model.by_view = Holder(lock=lock, row=model[3].weight.detach()[0])
    model.by_call = Holder(lock=lock, call=functools.partial(model[3].forward))
    twin = copy_of(model)
    assert twin.by_weight.weight is twin[3].weight
    assert twin.by_view.row.data_ptr() != model.by_view.row.data_ptr()
    assert twin.by_call.call.func.__self__ is twin[3]


def test_a_generator_that_holds_the_model_warns(copy_of):
    def outputs(layer):
        yield layer(torch.ones(1, 4, 3, 3))

    model = conv_net()
    model.outputs = outputs(model[3])
    with pytest.warns(UserWarning, match="generator .* still refers to the original"):
        assert copy_of(model).outputs is model.outputs


def test_an_object_that_copes_with_its_own_lock_is_left_to_it(copy_of):
    class Renewing(Holder):
        def __deepcopy__(self, memo):
            return Renewing(lock=threading.Lock())

    model = conv_net()
    model.lock, model.renewing = threading.Lock(), Renewing(lock=threading.Lock())
    assert copy_of(model).renewing.lock is not model.renewing.lock


def test_what_deepspeed_leaves_on_a_parameter(copy_of, process_group):
    model = conv_net()
    weight = model[3].weight
    weight.group = dist.group.WORLD
    weight.mapping = Holder(parameter=weight, group=weight.group)
    weight.itself = MethodType(lambda self: self, weight)
    twin = copy_of(model)[3].weight
    assert twin.group is twin.mapping.group is weight.group
    assert twin.mapping.parameter is twin.itself() is twin and twin is not weight


def test_wrapped_and_parametrized_modules_share_too(copy_of):
    model = conv_net()
    nn.utils.parametrizations.weight_norm(model[3])
    model[3].lock = threading.Lock()
    assert copy_of(model)[3].lock is model[3].lock
    assert copy_model(nn.Sequential(nn.DataParallel(model)))[0][3].lock is model[3].lock


def test_a_model_under_fsdp_shares_too(process_group):
    model = conv_net()
    model[0].group = dist.group.WORLD
    model.runner = Holder(layer=model[0], lock=threading.Lock())
    for module in (model[0], model):
        fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
    twin = averaged(model)
    assert type(twin[0]) is nn.Conv2d and twin[0].group is model[0].group
    assert twin.runner.layer is twin[0] and twin.runner.lock is model.runner.lock


def test_an_ordinary_model_is_not_searched(copy_of):
    with mock.patch.object(_uncopyable, "find_exceptions") as search:
        copy_of(conv_net())
    search.assert_not_called()


def test_no_tensor_is_copied_twice():
    model = conv_net()
    model[0].table = torch.arange(4.0)
    model[2].lock = threading.Lock()
    model[3].end_of_table = model[0].table[2:]
    copy_tensor = mock.Mock(side_effect=torch.empty_like)
    with torch.profiler.profile(record_shapes=True) as profile:
        twin = copy_model(model, copy_tensor)
    assert copy_tensor.call_count == len(model.state_dict())
    shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert shapes.count([model[0].table.nbytes]) == 1
    twin[0].table.zero_()
    assert twin[3].end_of_table.tolist() == [0, 0] and model[3].end_of_table.tolist() == [2, 3]


@pytest.mark.parametrize("after_a_lock", [False, True])
@pytest.mark.parametrize(
    "error",
    [
        MemoryError("no memory"),
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        KeyError("a fault"),
    ],
)
def test_real_errors_are_raised(copy_of, error, after_a_lock):
    class Failing:
        def __deepcopy__(self, memo):
            raise error

    model = conv_net()
    model.things = [threading.Lock()] * after_a_lock + [Failing()]
    with pytest.raises(type(error)) as raised:
        copy_of(model)
    assert raised.value is error


def recurrent():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.LSTM(4, 4))


def test_only_scattered_rnns_on_cuda_are_flattened(monkeypatch):
    scattered, flat, kept = model = nn.ModuleList([nn.LSTM(2, 2), nn.GRU(2, 2), nn.RNN(2, 2)])
    nn.utils.vector_to_parameters(torch.zeros(36), flat.parameters())
    flattened = []
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda rnn: flattened.append(rnn))
    flatten_rnn_weights(model)
    assert flattened == []
    monkeypatch.setattr(nn.Parameter, "is_cuda", True)
    flatten_rnn_weights(model, keep=lambda tensor: tensor is kept.bias_hh_l0)
    assert flattened == [scattered]


def test_fuse_model_flattens_its_copy_only(monkeypatch):
    model, flattened = recurrent(), []
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda rnn: flattened.append(rnn))
    monkeypatch.setattr(nn.Parameter, "is_cuda", property(lambda weight: len(weight) == 16))
    twin, _ = fuse_model(model, torch.randn(5, 3))
    assert twin[2] in flattened and model[2] not in flattened


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error:RNN module weights")
def test_a_folded_lstm_is_flat_on_cuda():
    model, x = recurrent().cuda().eval(), torch.randn(5, 3, device="cuda")
    twin, _ = fuse_model(model, x)
    assert len({weight.untyped_storage().data_ptr() for weight in twin[2].parameters()}) == 1
    torch.testing.assert_close(twin(x), model(x), rtol=1e-2, atol=1e-2)
