"""FSDP2 in real processes."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import in_ranks, on_gloo_and_nccl, randomise_norms, same_bits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode

import torchfast
from torchfast import ModelEMA
from torchfast.ema import PowerFunction, save_snapshot, synthesize

pytestmark = pytest.mark.filterwarnings("ignore:the state's schedule")
DECAYS = [PowerFunction(0.2), PowerFunction(0.1)]


def network(sharded, device="cpu"):
    """Seven rows divide unevenly, and one row leaves a rank with nothing."""
    torch.manual_seed(0)
    model = randomise_norms(nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 1)))
    model.to(device)
    if sharded:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
    return model


def train(model, ema):
    """Every rank sees the same batches, so the result is that of one process."""
    ema.attach(optimizer := torch.optim.SGD(model.parameters(), 0.1))
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(6, 5).to(model[0].weight.device)).square().mean().backward()
        optimizer.step()
    return ema


def whole(ema):
    return [
        {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in weights.items()}
        for weights in ema.state_dict()["averages"]
    ]


def reference(device="cpu"):
    return train(model := network(False, device), ModelEMA(model, DECAYS))


def train_and_save(device, folder):
    expected, x = reference(device), torch.randn(3, 5).to(device)
    for backend in ("torch", "native"):
        with torchfast.use_backend(backend):
            ema = train(model := network(True, device), ModelEMA(model, DECAYS))
        torch.testing.assert_close(whole(ema), whole(expected))
    dcp.save(ema.state_dict(), checkpoint_id=folder / "state")
    save_snapshot(ema, folder / "snapshots")

    with torch.no_grad():
        before = model.eval()(x)
        with ema.applied():
            torch.testing.assert_close(model(x), expected.ema(x))
        assert same_bits(model(x), before)
    with CommDebugMode() as traffic, mock.patch("torchfast.ops.ema.blend.blend_") as twin:
        ema.update()
    assert (
        traffic.get_total_counts() == 0 and ema._engine.cache.kernels.rest == [] and not twin.called
    )

    guarded = ModelEMA(model, skip_nonfinite=True)
    if dist.get_rank() == 1:
        model[0].weight.to_local().detach().fill_(torch.nan)
    guarded.update()
    assert (guarded.updates, guarded.skipped) == (0, 1)


def load(folder, sharded=True):
    ema, expected = ModelEMA(network(sharded), [0.5, 0.5]), reference()
    dcp.load(state := ema.state_dict(), checkpoint_id=folder / "state")
    ema.load_state_dict(state)
    torch.testing.assert_close(whole(ema), whole(expected))
    assert (ema.updates, ema.decays) == (4, expected.decays)
    ema.load_state_dict(network(False).state_dict(), updates=1)
    torch.testing.assert_close(whole(ema)[1], dict(network(False).state_dict()))


@on_gloo_and_nccl
def test_ranks_average_their_shards_and_the_state_loads_at_any_world_size(device_type, tmp_path):
    in_ranks(2, train_and_save, device_type, tmp_path, device_type=device_type)
    in_ranks(3, load, tmp_path)
    load(tmp_path, sharded=False)
    found = synthesize(tmp_path / "snapshots", 0.2)
    torch.testing.assert_close(dict(found), whole(reference())[0])
