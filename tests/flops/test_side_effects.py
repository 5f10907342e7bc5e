"""What a count can reach besides the model that it is given."""

import collections
import dataclasses
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support import conv_net, snapshot, unchanged
from torch import nn

from torchfast import count_flops, count_memory, model_info, profile


class Centring(nn.Linear):
    def forward(self, x):
        self.mean = x.detach().mean(0) * random.random()
        return super().forward(x - self.mean)


def test_the_modules_of_a_function_stay_as_they_were():
    job, x = SimpleNamespace(model=Centring(4, 4)), torch.ones(2, 4)
    job.model.weight.register_post_accumulate_grad_hook(pytest.fail)
    state = random.getstate()
    report = count_flops(lambda x: job.model(x).sum(), x, backward=True)
    assert (report.params, report.by_module["model"].backward_macs) == (20, 32)
    assert not hasattr(job.model, "mean") and random.getstate() == state


def test_a_function_may_run_backward_but_no_optimizer():
    model, x = nn.Linear(4, 4), torch.ones(2, 4)
    report = count_flops(lambda x: model(x).sum().backward(), x, backward=True)
    assert (report.macs, report.backward_macs, model.weight.grad) == (32, 32, None)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="uses the optimizer"):
        count_flops(lambda x: optimizer.step(), x)


def test_an_argument_that_the_model_writes_to_is_copied():
    def step(x, cache):
        cache.keys = torch.cat([cache.keys, x])
        return cache.keys @ x.T

    cache = SimpleNamespace(keys=(keys := torch.ones(8, 4)))
    assert count_flops(step, (torch.ones(1, 4), cache)).macs == 36 and cache.keys is keys


def test_no_tensor_without_values_stays_behind_unnoticed():
    mask, kept = functools.lru_cache(lambda n: torch.ones(n, n).tril()), []
    count_flops(lambda x: x @ mask(512), torch.ones(512))
    assert mask(512).sum() == 512 * 513 / 2
    with pytest.warns(UserWarning, match="has kept a tensor"):
        count_flops(lambda x: kept.append(x.sin()), torch.ones(512))


def test_embedding_bags_and_sparse_gradients_have_rules():
    ids, bag = torch.ones(2, 3).long(), nn.EmbeddingBag(5, 4, sparse=True)
    assert count_flops(bag, ids, backward=True, strict=True).elementwise == 24
    assert count_flops(nn.Embedding(5, 4, sparse=True), ids, backward=True, strict=True).macs == 0


def test_a_sharded_model_is_counted_and_still_trains(process_group):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    model, x = fully_shard(conv_net(), mesh=mesh), torch.randn(1, 3, 8, 8)
    assert count_flops(model, x, backward=True) == count_flops(conv_net(), x, backward=True)
    assert model_info(model).gflops == model_info(conv_net()).gflops
    model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_profile_times_the_compiled_code():
    def backend(graph, inputs):
        return lambda *args: calls.append(1) or graph(*args)

    calls, before = [], snapshot(model := conv_net())
    [row] = profile(torch.randn(2, 3, 8, 8), torch.compile(model, backend=backend), n=2)
    assert (row.name, row.error) == ("compiled Sequential", None) and len(calls) >= 2
    assert unchanged(model, before) and model[0].weight.grad is None


def test_flex_attention_counts_and_a_double_backward_is_not_lost():
    from torch.nn.attention.flex_attention import flex_attention

    assert count_flops(flex_attention, (torch.ones(1, 12, 64, 64),) * 3).macs == 6_291_456
    gru, x = nn.GRU(2, 2), torch.ones(3, 2, requires_grad=True)
    with pytest.warns(UserWarning, match="double backward of gru"):
        count_flops(
            lambda x: torch.autograd.grad(gru(x)[0].sum(), x, create_graph=True), x, backward=True
        )


def test_a_shape_in_place_of_a_tensor_is_explained():
    with pytest.raises(TypeError, match=r"as in torch\.zeros\(1, 3\)"):
        count_flops(nn.Linear(3, 3), (1, 3))


@dataclasses.dataclass
class Meter:
    values: list


def test_nested_containers_and_helpers_of_a_module_are_restored():
    class Remembering(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            self.recent.append(y)
            self.by_layer[0]["outputs"].append(y)
            self.meter.values.append(y)
            self.seen.add(len(x)), self.calls.update("a")
            return y

    model = Remembering(2, 2)
    model.recent, model.by_layer = collections.deque([1], maxlen=1), [{"outputs": [2]}]
    model.meter, model.seen, model.calls = Meter([]), set(), collections.Counter("a")
    count_flops(model, torch.zeros(3, 2))
    assert (list(model.recent), model.by_layer, model.meter) == ([1], [{"outputs": [2]}], Meter([]))
    assert not model.seen and model.calls == {"a": 1}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_another_thread_can_call_flex_attention_during_a_count():
    from torch.nn.attention.flex_attention import flex_attention

    x, found = torch.randn(1, 1, 8, 16), []

    def model(query):
        (thread := threading.Thread(target=lambda: found.append(flex_attention(x, x, x)))).start()
        thread.join()
        return flex_attention(query, query, query)

    assert count_flops(model, x, method="shapes").macs == 2 * 8 * 8 * 16
    torch.testing.assert_close(found, [nn.functional.scaled_dot_product_attention(x, x, x)])


def compiled_with_a_log():
    def backend(graph, inputs):
        return lambda *args: calls.append(threading.get_ident()) or graph(*args)

    calls = []
    compiled = torch.compile(lambda x: x @ x, backend=backend, fullgraph=True)
    compiled(torch.ones(2, 2)), calls.clear()
    return compiled, calls


@pytest.mark.parametrize("count", [count_flops, count_memory])
def test_another_thread_runs_compiled_code_during_a_count(count):
    compiled, calls = compiled_with_a_log()
    thread = threading.Thread(target=compiled, args=[torch.ones(2, 2)])
    count(lambda x: (thread.start(), thread.join(), compiled(x)), torch.ones(2, 2))
    assert calls == [thread.ident]


@pytest.mark.parametrize("count", [count_flops, count_memory])
def test_threads_may_count_one_model_at_once(count):
    (compiled, calls), model = compiled_with_a_log(), conv_net()
    inputs, before = [torch.randn(n, 3, 8, 8) for n in range(2, 22)], snapshot(model)
    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(functools.partial(count, model), inputs))
    assert unchanged(model, before) and reports == [count(model, x) for x in inputs]
    compiled(torch.ones(2, 2))
    assert len(calls) == 1


def test_a_warning_of_a_count_names_the_callers_line():
    with pytest.warns(UserWarning, match="no FLOP rule") as caught:
        count_flops(torch.cdist, (torch.ones(4, 3), torch.ones(5, 3)))
    assert caught[0].filename == __file__
