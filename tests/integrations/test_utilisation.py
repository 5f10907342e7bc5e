"""The meter of the MFU callbacks, without a framework."""

from unittest import mock

import pytest
import torch
from torch import nn

import torchfast
from torchfast.flops.peaks import peak_of
from torchfast.integrations.utilisation import BatchMeter


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)

    def forward(self, input_ids, position_ids=None):
        return self.layer(self.words(input_ids))


def flops_of(model, *shape):
    return torchfast.count_flops(model, torch.zeros(shape).long(), backward=True)


def metered_flops(model, batches):
    meter, counts = BatchMeter(1e9, None, None), []
    meter.start(model, torch.device("cpu"), torch.float32)
    for batch in batches:
        meter.add(batch, lambda b=batch: counts.append(1) or flops_of(model, *b["input_ids"].shape))
    return meter.metrics()["flops_per_second"] * meter.latest.seconds, len(counts)


def test_new_shapes_are_scaled_exactly_while_a_count_would_cost_too_much():
    model, shapes = Model(), [(2, 50), (3, 7), (1, 400)]
    with mock.patch("torchfast.integrations.batch_costs._SHARE_OF_TIME", 0):
        total, counts = metered_flops(model, [{"input_ids": torch.zeros(s)} for s in shapes])
    assert counts == 1 and total == pytest.approx(
        sum(flops_of(model, *s).model_flops for s in shapes)
    )


def test_packed_documents_cost_what_they_would_apart():
    model, lengths = Model(), (300, 20, 180)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    total, _ = metered_flops(model, [{"input_ids": positions * 0, "position_ids": positions}])
    assert total == pytest.approx(sum(flops_of(model, 1, n).model_flops for n in lengths))


def card(name):
    return mock.patch.multiple(
        torch.cuda, is_available=lambda: True, get_device_name=lambda d: name
    )


def test_float32_convolutions_are_measured_against_tf32_on_the_meters_own_gpu():
    conv = torchfast.count_flops(nn.Conv2d(3, 3, 3), torch.zeros(1, 3, 8, 8), backward=True)
    with card("NVIDIA A100-SXM4-80GB"), mock.patch.object(torch.accelerator, "synchronize") as wait:
        for cost, peak in ((conv, 156e12), (flops_of(Model(), 1, 4), 19.5e12)):
            (meter := torchfast.FlopMeter(cost, "auto", dtype=torch.float32, device=1)).step()
            found = meter.read()
            assert found.flops_per_second / found.hfu == pytest.approx(peak)
    assert {str(call.args[0]) for call in wait.mock_calls} == {"cuda:1"}


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100", 989.4),
        ("AMD Instinct MI300X VF", 1307.4),
        ("NVIDIA GH200 480GB", 989.4),
        ("NVIDIA GH200 144G HBM3e", 989.4),
        ("NVIDIA A10G", 70),
        ("NVIDIA GeForce RTX 5090", 209.5),
    ],
)
def test_the_names_that_cards_really_have(name, teraflops):
    with card(name):
        assert peak_of(0, torch.bfloat16) == pytest.approx(1e12 * teraflops)
