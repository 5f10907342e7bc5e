"""A dry run leaves the model, the user's hooks and the process as they were."""

import os
import resource
import signal
import sys
import threading
import time
from functools import partial

import pytest
import torch
from support import run_python
from torch import nn

import torchfast
from torchfast import count_flops, count_memory
from torchfast.optim import muon_groups

last_output = None


class Remembering(nn.Sequential):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


def state_of(model):
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    flags = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    tensors = [(id(t), t.tolist()) for t in model.state_dict(keep_vars=True).values()]
    return modes, flags, tensors, [sorted(vars(module)) for module in model.modules()]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flops", "memory", "groups", "fuse_model", "export_graphs"])
def test_ctrl_c_at_any_line_leaves_the_model_and_torchs_modes_whole(name, tmp_path):
    model, x = Remembering(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(8, 4)
    call = {
        "flops": partial(count_flops, backward=True),
        "memory": partial(count_memory, optimizer=torch.optim.SGD(model.parameters())),
        "groups": muon_groups,
        "fuse_model": torchfast.fuse_model,
        "export_graphs": partial(torchfast.export_graphs, directory=tmp_path),
    }[name]

    def lines_until(last):
        count = 0

        def trace(frame, event, _):
            nonlocal count
            count += 1
            if count == last:  # as Python does between two instructions
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
            return trace

        sys.settrace(trace)
        try:
            call(model, x)
        except KeyboardInterrupt:
            return None
        finally:
            sys.settrace(None)
        return count

    before, handler = state_of(model), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        call(model, x)
        total, tries = lines_until(None), 6 if name == "export_graphs" else 20
        for last in range(1, total * 9 // 10, total // tries):
            assert lines_until(last) is None and state_of(model) == before
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)


def test_ctrl_c_stops_a_model_that_waits():
    def waiting(x):
        signal.raise_signal(signal.SIGINT)
        time.sleep(1000)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        count_memory(waiting, torch.ones(2))
    signal.signal(signal.SIGINT, handler)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [count_flops, count_memory, muon_groups])
def test_what_hooks_have_kept_stays(count):
    class Recorder:
        def record(self, module, args, output):
            self.output = output

    def into_variables(module, args, output):
        global last_output
        nonlocal enclosed
        last_output = enclosed = output

    model, x, recorder = nn.Linear(512, 512), torch.randn(512, 512), Recorder()
    by_name, history, enclosed = {}, [], None
    model.register_forward_hook(lambda _, __, output: by_name.update(features=output))
    model.register_forward_hook(partial(lambda log, _, __, output: log.append(output), history))
    model.register_forward_hook(recorder.record), model.register_forward_hook(into_variables)
    output = model(x)
    count(model, x)
    kept = by_name["features"], *history, recorder.output, last_output, enclosed
    assert len(kept) == 5 and all(each is output for each in kept)


def test_a_count_needs_no_file():
    x, limits = torch.empty(1 << 43, device="meta"), resource.getrlimit(resource.RLIMIT_FSIZE)
    count_memory(torch.sin, x[:2])
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
    try:
        assert count_memory(torch.sin, x).peak == 2 * x.nbytes
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_count_can_count():
    begun, done, x = threading.Event(), threading.Event(), torch.ones(2)
    waiting = lambda x: (begun.set(), done.wait(60), x + 1)[2]  # noqa: E731
    (thread := threading.Thread(target=count_memory, args=(waiting, x))).start()
    begun.wait(60)
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(20)
        os._exit(count_memory(torch.sin, x).peak)
    done.set(), thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 16


@pytest.mark.slow
def test_largest_batch_allocates_no_batch_and_no_report_changes_a_seeded_run():
    output = run_python("""
        import random, resource, torch, torchfast
        model, x, state = torch.nn.Linear(4096, 10), torch.randn(2, 4096), random.getstate()
        str(torchfast.count_memory(model, x))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert torchfast.largest_batch(model, x, budget=2**30, device="cuda") > 60_000
        assert random.getstate() == state
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """)
    assert int(output) < 50_000


@pytest.mark.filterwarnings("error")
def test_what_backward_hooks_and_the_hooks_of_an_outer_module_have_kept_stays():
    outer, x, kept = nn.Sequential(nn.Linear(512, 512)), torch.randn(512, 512).requires_grad_(), {}
    outer.features = {}
    outer[0].register_forward_hook(lambda _, __, output: outer.features.update(last=output))
    outer[0].register_full_backward_hook(lambda _, __, gradients: kept.update(last=gradients[0]))
    outer(x).square().sum().backward()
    count_memory(outer[0], x, optimizer=torch.optim.SGD(outer.parameters()))
    torch.testing.assert_close(kept["last"], 2 * outer.features["last"])
