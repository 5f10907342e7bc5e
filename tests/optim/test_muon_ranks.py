"""Muon in real processes, with uneven shards."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import in_ranks, on_gloo_and_nccl
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard

import torchfast
from torchfast.common import _sharding
from torchfast.optim import Muon, muon_groups


class Network(nn.Module):
    """Two rows leave the third rank with nothing."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.Parameter(torch.randn(5, 6, 6))
        self.conv, self.qkv = nn.Conv1d(6, 7, 3, padding=1), nn.Linear(7, 15)
        self.layers = nn.Sequential(
            nn.Linear(15, 2), nn.Linear(2, 6), *(nn.Linear(6, 6) for _ in range(7))
        )

    def forward(self, x):
        x = self.conv((x @ self.experts).tanh().permute(1, 2, 0)).mean(2)
        return self.layers(self.qkv(x).tanh())


def trained(device, wrap=lambda model: model, **options):
    """The weights, their average, the norms, and how many matrices this rank orthogonalised."""
    runner = wrap(model := Network().to(device, torch.float64))
    optimizer = Muon(
        muon_groups(model, split={"qkv.weight": 3}), 0.05, max_grad_norm=0.1, **options
    )
    ema = torchfast.ModelEMA(model, 0.5, tau=0).attach(optimizer)
    with mock.patch("torch.div", wraps=torch.div) as normalise:
        for _ in range(3):
            optimizer.zero_grad()
            runner(torch.randn(4, 6, dtype=torch.float64).to(device)).square().mean().backward()
            optimizer.step()
    count = sum(len(call.args[0]) for call in normalise.call_args_list) // 3
    weights = list(map(_sharding.whole, model.parameters()))
    return (weights, ema.independent_copy().state_dict(), optimizer.grad_norms()), count


def on_each_rank(device):
    ranks = dist.get_world_size()
    (expected, matrices), mesh = trained(device), init_device_mesh(device, (ranks,))

    with pytest.raises(ValueError, match="drop distributed=True"):
        ZeroRedundancyOptimizer(
            [nn.Parameter(torch.eye(2, device=device)) for _ in range(3)], Muon, distributed=True
        )

    def by_columns(weight):
        return Shard(1) if weight.shape[-2:] == (6, 6) else None

    ways = [
        (lambda model: fully_shard(model, mesh=mesh), {}),
        (lambda model: fully_shard(model, mesh=mesh, shard_placement_fn=by_columns), {}),
        (nn.parallel.DistributedDataParallel, {"distributed": True}),
    ]
    for backend, limit in (("native", None), ("native", 1), ("torch", 2000)):
        for wrap, options in ways:
            with torchfast.use_backend(backend):
                found, count = trained(device, wrap, scratch_bytes=limit, **options)
            torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
            dist.all_gather_object(counts := [None] * ranks, count)
            assert sum(counts) == matrices == 17 and min(counts) > 0


@on_gloo_and_nccl
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_ranks_equal_one_process_and_orthogonalise_each_matrix_once(ranks, device_type):
    in_ranks(ranks, on_each_rank, device_type, device_type=device_type)
