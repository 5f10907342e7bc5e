"""`race` times torchfast and its baselines in turn, so that all meet the same machine."""

import statistics
import time

import pytest
import torch

import torchfast
from torchfast.ops.loader import load_cpu

THREADS = 2


def synchronized(function):
    if not torch.cuda.is_initialized():
        return function
    return lambda: (function(), torch.cuda.synchronize())


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@pytest.fixture(autouse=True)
def _fixed_conditions():
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    with torchfast.use_backend("native"):
        yield


@pytest.fixture
def instruction_set():
    """Holds the kernels to torch's instruction set, which ATEN_CPU_CAPABILITY chooses."""
    module, name = load_cpu().module, torch.backends.cpu.get_cpu_capability()
    best = module.isa()
    available = module.available_isas()
    module.set_isa(name.lower() if name.lower() in available else available[0])
    yield name.replace("AVX512", "AVX-512")
    module.set_isa(best)


@pytest.fixture
def race(benchmark):
    """`must` and `aim` refer to the fastest baseline. `prepare` runs before every call.

    With `share`, the baseline is a larger piece of work, and no alternative.
    """

    def run(
        work,
        ours,
        baselines,
        *,
        must=None,
        aim=None,
        rounds=40,
        prepare=None,
        moved=None,
        share=False,
    ):
        prepare = synchronized(prepare or (lambda: None))
        times = {name: [] for name in baselines}

        def time_baselines():
            for name, baseline in baselines.items():
                prepare()
                times[name].append(seconds(synchronized(baseline)))
            prepare()

        benchmark.pedantic(synchronized(ours), setup=time_baselines, rounds=rounds, warmup_rounds=2)
        medians = {name: statistics.median(values[2:]) for name, values in times.items()}
        ranked = dict(sorted(medians.items(), key=lambda item: item[1]))
        benchmark.extra_info.update(
            work=work, baselines=ranked, must=must, aim=aim, moved=moved, share=share
        )

    return run


def copy_bandwidth(device):
    """Bytes read plus bytes written per second, by `Tensor.copy_` on 1 GiB."""
    source = torch.ones(1 << 28, device=device)
    target = source.clone()
    copy = synchronized(lambda: target.copy_(source))
    return 2 * source.nbytes / statistics.median(seconds(copy) for _ in range(11))


def pytest_benchmark_update_machine_info(config, machine_info):
    on_gpu = config.getoption("keyword") == "cuda"
    torch.set_num_threads(THREADS)
    machine_info["torchfast"] = {
        "torch": torch.__version__,
        "threads": THREADS,
        "isa": torchfast.ops.backends.describe()["instruction set"],
        "copy": copy_bandwidth("cuda" if on_gpu else "cpu"),
        "gpu": on_gpu and torch.cuda.get_device_name(),
    }
