import pytest
import thop
import torch
from workloads import build

import torchfast


def test_a_million_rnn_configurations(race):
    def between(low, high):
        return torch.randint(low, high + 1, (1_000_000,))

    sizes = between(16, 1024), between(16, 2048), between(1, 512)
    options = {"num_layers": between(1, 6), "bidirectional": between(0, 1)}

    def count():
        return torchfast.rnn_flops_array("LSTM", *sizes, **options)

    def twin():
        with torchfast.use_backend("torch"):
            return count()

    race("a million RNN configurations", count, {"the torch twin": twin}, must=3, aim=10)


def race_count(race, name, model, x, **options):
    peers = {"ultralytics-thop": lambda: thop.profile(model, (x,), verbose=False)}
    race(f"`count_flops`, {name}", lambda: torchfast.count_flops(model, x), peers, **options)


def test_count_a_large_lstm(race):
    model = torch.nn.Sequential(torch.nn.LSTM(512, 1024, 4, bidirectional=True))
    race_count(race, "4-layer BiLSTM", model, torch.randn(200, 16, 512), must=1000, rounds=5)


@pytest.mark.parametrize("batch", [1, 8])
def test_count_resnet(race, batch):
    goal = {"must": 5, "aim": 20, "rounds": 15} if batch == 1 else {"rounds": 3}
    model, x = build("ResNet-50").eval(), torch.randn(batch, 3, 224, 224)
    race_count(race, f"ResNet-50, batch {batch}", model, x, **goal)
