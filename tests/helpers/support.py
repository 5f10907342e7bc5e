"""Models and comparisons that several test files use."""

import datetime
import inspect
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests/saved"  # a small file of each stored format and version
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def bits(tensor):
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return tensor.detach().cpu().contiguous().view(integer)


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def unchanged(model, before):
    now = model.state_dict()
    return now.keys() == before.keys() and all(same_bits(now[k], before[k]) for k in now)


@torch.no_grad()
def randomise_norms(model):
    """A fresh BatchNorm is the identity, which hides most faults."""
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_var.uniform_(0.5, 2)
            module.running_mean.normal_(0, 0.3)
            if getattr(module, "weight", None) is not None:
                module.weight.uniform_(0.5, 1.5).mul_(torch.randn_like(module.weight).sign())
            if getattr(module, "bias", None) is not None:
                module.bias.normal_(0, 0.3)
    return model


def conv_net(device="cpu"):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3, bias=False)
    return randomise_norms(nn.Sequential(*layers)).to(device)


@torch.no_grad()
def perturb(model):
    """Stands in for a training step."""
    for tensor in {id(t): t for t in model.state_dict(keep_vars=True).values()}.values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 4)
        elif tensor.dtype != torch.bool:
            tensor.add_(1)


class Wrapped(torch.Tensor):
    """A subclass without memory of its own, as DTensor and quantised tensors are."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, strides=inner.stride(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        from torch.utils._pytree import tree_map_only

        args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


def run_python(code, *, cwd=None, timeout=120, **environment):
    """Runs code in a fresh interpreter, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


# scripts/gpu_check.py selects by these names.
on_gloo_and_nccl = pytest.mark.parametrize(
    "device_type", ["cpu", "cuda"], ids=["cpu-gloo", "cuda-nccl"]
)


def in_ranks(count, function, *args, device_type="cpu"):
    """Runs a test module's function in `count` new processes, joined on loopback.

    On the CPU they use gloo, and are forked from a server that has already imported torch, which
    takes seconds. On CUDA they use NCCL, and "cuda" means a GPU of the rank's own.
    """
    if device_type == "cuda" and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    # CUDA does not survive a fork if any of the server's imports has asked the driver for GPUs.
    method = "spawn" if device_type == "cuda" else "forkserver"
    multiprocessing.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.fsdp"])
    with tempfile.TemporaryDirectory() as folder:
        place = inspect.getfile(function), function.__name__
        arguments = count, device_type, folder, dict(os.environ), place, args
        torch.multiprocessing.start_processes(_rank, arguments, count, start_method=method)


def _rank(rank, count, device_type, folder, environment, place, args):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if device_type == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device_type == "cuda" else "gloo"
    options = {"rank": rank, "world_size": count, "timeout": datetime.timedelta(seconds=90)}
    torch.distributed.init_process_group(backend, f"file://{folder}/store", **options)
    runpy.run_path(place[0])[place[1]](*args)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
