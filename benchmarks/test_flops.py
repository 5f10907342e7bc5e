import torch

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
