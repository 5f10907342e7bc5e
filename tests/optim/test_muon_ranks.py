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
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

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
    groups = muon_groups(model, torch.ones(4, 6).double(), split={"qkv.weight": 3})
    optimizer = Muon(groups, 0.05, max_grad_norm=0.1, **options)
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
    normalized = trained(device, normuon_beta=0.9)[0]
    for wrap, options in ways:
        found = trained(device, wrap, normuon_beta=0.9, **options)[0]
        torch.testing.assert_close(found, normalized, rtol=1e-9, atol=1e-9)
        for backend, limit in (("native", None), ("native", 1), ("torch", 2000)):
            with torchfast.use_backend(backend):
                found, count = trained(device, wrap, scratch_bytes=limit, **options)
            torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
            dist.all_gather_object(counts := [None] * ranks, count)
            assert sum(counts) == matrices == 17 and min(counts) > 0


@on_gloo_and_nccl
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_ranks_equal_one_process_and_orthogonalise_each_matrix_once(ranks, device_type):
    in_ranks(ranks, on_each_rank, device_type, device_type=device_type)


def with_tensor_parallelism(device, shape):
    mesh = init_device_mesh(device, shape, mesh_dim_names=("replicas", "data", "tensor"))

    def parallel(model):
        plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
        return fully_shard(
            parallelize_module(model, mesh["tensor"], plan), mesh=mesh["replicas", "data"]
        )

    def weights(wrap, **options):
        torch.manual_seed(0)
        layers = nn.Linear(5, 7), nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 7), nn.Linear(7, 3)
        model, x = wrap(nn.Sequential(*layers).to(device).double()), torch.randn(4, 5).double()
        groups = muon_groups(model, x, split={"1.weight": 3})
        optimizer = Muon(groups, 0.05, max_grad_norm=0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            model(x.to(device)).square().mean().backward()
            optimizer.step()
        return list(map(_sharding.whole, model.parameters()))

    for options in ({}, {"scratch_bytes": 1}, {"normuon_beta": 0.9}):
        found, expected = (weights(wrap, **options) for wrap in (parallel, lambda model: model))
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@on_gloo_and_nccl
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 2), *(pytest.param(each, marks=pytest.mark.slow) for each in ((1, 2, 2), (2, 2, 2)))],
)
def test_fsdp2_with_tensor_parallelism_equals_one_process(shape, device_type):
    ranks = shape[0] * shape[1] * shape[2]
    in_ranks(ranks, with_tensor_parallelism, device_type, shape, device_type=device_type)


def exchanging(device):
    mesh = init_device_mesh(device, (2,))

    def update(place, size, dtype):
        torch.manual_seed(0)
        weight = nn.Parameter(place(torch.zeros(9, 12, device=device)))
        weight.grad = place(size * torch.randn(9, 12).to(device))
        Muon([weight], 1, eps=0, product_dtype=dtype).step()
        return _sharding.whole(weight)

    for dtype, size in ((torch.float16, 1e-9), (torch.float16, 1e9), (torch.bfloat16, 1)):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent:
            found = update(lambda tensor: distribute_tensor(tensor, mesh, [Shard(0)]), size, dtype)
        assert [call.args[1].dtype for call in sent.call_args_list] == [dtype] * 2
        exact = update(lambda tensor: tensor, size, torch.float32)
        alone = update(lambda tensor: tensor, size, dtype)
        assert (found - exact).norm() < 2 * (alone - exact).norm()


@on_gloo_and_nccl
def test_ranks_exchange_the_products_16_bit_dtype_at_any_scale(device_type):
    in_ranks(2, exchanging, device_type, device_type=device_type)


def test_offloaded_shards_are_sent_from_the_meshs_device():
    """The meta device stands for the GPU, whose group could not send CPU tensors."""
    from torchfast.ops.optim.muon import exchange, spread

    output, group = mock.Mock(), spread.Spread(None, 0, 2, "meta")
    with (
        mock.patch.object(dist, "all_to_all_single") as sent,
        mock.patch("torch.empty_like", lambda _, device: torch.empty(4, device=device)),
    ):
        exchange._all_to_all(output, torch.ones(4), [2, 2], [2, 2], group)
    received, input = sent.call_args.args[:2]
    assert received.is_meta and input.is_meta and output.copy_.call_args.args[0] is received
