"""DDP and FSDP2 in real processes."""

from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import in_ranks, on_gloo_and_nccl, same_bits
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchfast
from torchfast import ModelEMA
from torchfast.common import _sharding


def network(device, dtype=torch.float64):
    """Seven rows divide unevenly, and one row leaves a rank with nothing."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.PReLU(), nn.Linear(7, 1)).to(device, dtype)


def train(model, optimizer, whole_batch=False, clip=None, steps=3):
    """Each rank takes its half of a batch."""
    generator, weight = torch.Generator().manual_seed(1), next(model.parameters())
    for _ in range(steps):
        batch = torch.randn(8, 5, generator=generator).to(weight.device, weight.dtype)
        optimizer.zero_grad()
        model(batch if whole_batch else batch.chunk(2)[dist.get_rank()]).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), clip) if clip else None
        optimizer.step()
    return norm


def is_same_everywhere(tensor):
    dist.all_gather_object(gathered := [None, None], tensor.detach().cpu())
    return same_bits(*gathered)


def data_parallel(device, expected, norm):
    for dtype in (torch.float64, torch.bfloat16):
        model = network(device, dtype)
        torch.manual_seed(dist.get_rank())
        optimizer = torchfast.optim.AdamW(model.parameters(), 0.01, max_grad_norm=0.01)
        train(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer)
        assert all(map(is_same_everywhere, [optimizer.grad_norm, *model.parameters()]))
        if dtype == torch.float64:
            torch.testing.assert_close(
                [*model.parameters(), optimizer.grad_norm], [*expected, norm]
            )


def sharded(mesh):
    """The PReLU's weight stays a plain tensor, which each rank has whole."""
    model = network(mesh.device_type)
    fully_shard(model, mesh=mesh, ignored_params={model[1].weight})
    model[1].weight.register_post_accumulate_grad_hook(
        lambda p: dist.all_reduce(p.grad.div_(2), async_op=True).wait() and None
    )
    return model, torchfast.optim.AdamW(
        model.parameters(), 0.01, max_grad_norm=0.01, skip_nonfinite=True
    )


def fully_sharded(mesh, expected, norm, average, folder):
    model, optimizer = sharded(mesh)
    ema = ModelEMA(model, 0.5, tau=0).attach(optimizer)
    train(model, optimizer)
    found = [*map(_sharding.whole, model.parameters()), optimizer.grad_norm]
    torch.testing.assert_close(found, [*expected, norm])
    torch.testing.assert_close(ema.independent_copy().state_dict(), average)

    if dist.get_rank() == 1 or mesh.ndim == 2:  # replicas have equal gradients
        model[0].weight.grad.to_local()[0] = torch.nan
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        optimizer.step()
    assert all_reduce.call_count == 1 and ema.updates == 3
    is_native = torchfast.backend(mesh.device_type) == "native"
    assert not is_native or optimizer._stepper.cache.kernels._by_torch is None

    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
    resumed = sharded(mesh)
    dcp.load(state := dict(enumerate(get_state_dict(*resumed))), checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=state[0], optim_state_dict=state[1])
    for run in ((model, optimizer), resumed):
        train(*run, steps=1)
    local = [[_sharding.local(p) for p in each.parameters()] for each in (model, resumed[0])]
    assert all(map(same_bits, *local))


def broadcast_in_another_format(mesh, old, new):
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    model = fully_shard(network(mesh.device_type, torch.float32), mesh=mesh)
    first, second = (torchfast.optim.AdamW(model.parameters(), moments=m) for m in (old, new))
    train(model, first, steps=1)
    first.zero_grad()
    saved = get_optimizer_state_dict(model, first, options=options)
    set_optimizer_state_dict(model, second, saved, options=options)
    first.convert_moments(new)
    for parameter in model.parameters():
        expected, found = first.state[parameter], second.state[parameter]
        assert found.keys() == expected.keys()
        assert all(same_bits(*map(_sharding.local, (found[k], expected[k]))) for k in found)


def run_all(device, folder):
    optimizer = torch.optim.AdamW((model := network(device)).parameters(), 0.01)
    ema = ModelEMA(model, 0.5, tau=0).attach(optimizer)
    expected = list(model.parameters()), train(model, optimizer, whole_batch=True, clip=0.01)
    meshes = (
        init_device_mesh(device, (2,)),
        init_device_mesh(device, (2, 1), mesh_dim_names=("a", "b")),
    )
    broadcast_in_another_format(meshes[0], "float32", "packed")
    broadcast_in_another_format(meshes[0], "packed", "float32")
    for backend in ("native", "torch"):
        with torchfast.use_backend(backend):
            data_parallel(device, *expected)
            for mesh in meshes:
                fully_sharded(
                    mesh, *expected, ema.ema.state_dict(), folder / f"{backend}{mesh.ndim}"
                )


@on_gloo_and_nccl
def test_two_ranks_equal_one_process(device_type, tmp_path):
    in_ranks(2, run_all, device_type, tmp_path, device_type=device_type)
