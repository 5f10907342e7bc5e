"""A step happens whole or not at all: under signals, threads and a lack of memory."""

import faulthandler
import itertools
import signal
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest
import torch
from optimizers import Pair, everything_in, parameters
from support import run_python, same_bits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchfast


class Counting:
    """Each step takes 1 from each weight, and the average copies them, so all can be compared."""

    def __init__(self, device, hook=False, odd=False):
        self.model = nn.ParameterList(torch.zeros(size, device=device) for size in (3, 5))
        if odd:  # torch steps this one, and the kernels the others
            self.model.append(torch.zeros(8, device=device)[::2])
        self.model.register_buffer("steps", torch.zeros(1, device=device))
        for weight in self.model:
            weight.grad = torch.ones_like(weight)
        self.optimizer = torchfast.optim.AdamW(self.model, 1, (0.0, 0.0), 0, 0, max_grad_norm=99)
        self.ema = torchfast.ModelEMA(self.model, 0, tau=0).attach(self.optimizer)
        if hook:
            self.optimizer.register_step_post_hook(lambda *_: None)
        self.optimizer.step()

    def steps(self):
        """The number of steps, on which the weights, the counts and the average must agree."""
        counts = [state["step"].reshape(1) for state in self.optimizer.state.values()]
        weights = [-p.detach() for model in (self.model, self.ema.ema) for p in model]
        [count] = {*torch.cat(counts + weights).tolist(), self.ema.updates}
        return count


def signal_at_call(number, function):
    """Runs `function`, and sends Ctrl-C at that call or return. False if there are not so many."""
    events = itertools.count()

    def count(frame, event, argument):
        if event in ("call", "c_return") and next(events) == number:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(count)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(events) <= number, "the signal was lost"
    return False


@pytest.mark.parametrize("case", [{}, {"hook": True}, {"odd": True}])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_leaves_the_weights_the_counts_and_the_ema_in_step(device, case):
    if torchfast.ops.backends.is_asynchronous(device) and device.type == "cpu":
        pytest.skip("the emulation's own mocks run Python inside native calls")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run, outcomes = Counting(device, **case), set()
        for number in itertools.count():
            run.optimizer.step(), run.optimizer.step()  # so that the next one is a steady step
            before = run.steps()
            # A signal inside torch's own `no_grad` or `record_function` can leave a mode on.
            with torch.enable_grad(), torch._C._EnableTorchFunction():
                if not signal_at_call(number, run.optimizer.step):
                    break
            outcomes.add(run.steps() - before)
        assert outcomes == {0, 1} and run.steps() == before + 1
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.skipif(not hasattr(faulthandler, "register"), reason="needs POSIX signals")
def test_a_step_leaves_the_handlers_of_python_and_of_c_libraries_as_they_were(tmp_path):
    seen, run = [], Counting("cpu", odd=True)
    previous = signal.signal(signal.SIGUSR1, handler := lambda *_: seen.append(1))
    with open(tmp_path / "stack", "w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        run.optimizer.step()
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    assert signal.signal(signal.SIGUSR1, previous) is handler and seen == [1]
    assert "most recent call first" in (tmp_path / "stack").read_text()


def test_threads_that_share_an_optimizer_take_turns(device):
    run, backend = Counting(device), torchfast.backend(device)

    def work():
        with torchfast.use_backend(backend):
            for _ in range(100):
                run.optimizer.step()

    interval, threads = sys.getswitchinterval(), [threading.Thread(target=work) for _ in range(3)]
    sys.setswitchinterval(1e-6)
    try:
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    assert run.steps() == 301


class OutOfMemory(TorchDispatchMode):
    """Fails the allocation of this number among those of at least 100 elements."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable)
        if is_new and result.numel() >= 100 and not result.is_meta:
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError
        return result


@pytest.mark.parametrize("name", ["AdamW", "SGD, nesterov"])
def test_a_first_step_that_runs_out_of_memory_can_be_taken_again(device, name):
    for number in itertools.count():
        pair = Pair(name, parameters(device, shapes=[(100,), (200,)]), 1)
        ema = torchfast.ModelEMA(nn.ParameterList(pair.ours), policy={"*": "copy"}).attach(
            pair.optimizer
        )
        pair.draw()
        pair.step_reference()
        with suppress(torch.OutOfMemoryError), OutOfMemory(number):
            pair.optimizer.step()
            break
        pair.optimizer.step()
        pair.check()
        assert ema.updates == 1
    assert number >= 2


@pytest.mark.parametrize("size", [0, 4])
def test_a_gradient_whose_storage_has_shrunk_is_refused(device, size):
    (pair := Pair("AdamW", parameters(device, shapes=[(9,), (9,)]))).step()
    before = everything_in(pair.optimizer)
    pair.ours[1].grad.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match="gradient of parameter 1 was freed"):
        pair.optimizer.step()
    assert all(map(same_bits, everything_in(pair.optimizer), before))


@torchfast.use_backend("native")
def test_a_steady_step_with_an_ema_stays_short_to_read():
    """In a process of its own, since the EMAs of other tests have global step hooks."""
    output = run_python("""
        import sys, torch, torchfast
        model, entered = torch.nn.Linear(2, 2), set()
        optimizer = torchfast.optim.AdamW(model.parameters(), max_grad_norm=1)
        ema = torchfast.ModelEMA(model).attach(optimizer)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.5
        sys.setprofile(lambda frame, event, _: event == "call" and entered.add(frame.f_code))
        optimizer.step()
        sys.setprofile(None)
        own = [code for code in entered if code.co_filename.startswith(torchfast.__path__[0])]
        print(len(own), len({code.co_filename for code in own}))
    """)
    functions, files = map(int, output.split())
    assert functions <= 35 and files <= 14, output


@pytest.mark.parametrize("betas", [[0.0, 0.0], np.zeros(2), torch.zeros(2)])
def test_an_option_that_is_edited_in_place_is_obeyed(betas):
    run = Counting("cpu")
    run.optimizer.param_groups[0]["betas"] = betas
    run.optimizer.step()
    betas[0], run.model[0].grad = 0.5, torch.full((3,), 3.0)
    run.optimizer.step()
    assert run.optimizer.state[run.model[0]]["exp_avg"].tolist() == [2, 2, 2]
