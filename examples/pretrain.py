"""Pretrains a small language model on the bytes of Python's standard library, with Muon and an EMA.

python examples/pretrain.py --steps 300
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import torchfast

WIDTH, LENGTH, BATCH = 64, 64, 16


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **layer) for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, rows):
        """The loss of predicting each byte from those before it."""
        hidden = self.bytes(rows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, rows.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return F.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), rows[:, 1:].flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps, device = parser.parse_args().steps, "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    rows = text.unfold(0, LENGTH + 1, LENGTH + 1).long().to(device)
    validation, training = rows[torch.randperm(len(rows))].tensor_split([256])

    model = LanguageModel().to(device)
    groups = torchfast.optim.muon_groups(model, split={"*.in_proj_weight": 3})
    print(groups)
    # Steps whose norm is over four times the usual one are skipped. The limit stays on the device.
    limit = torch.tensor(100.0, device=device)
    optimizer = torchfast.optim.Muon(groups, lr=1e-2, max_grad_norm=1.0, skip_grad_norm=limit)
    ema = torchfast.ModelEMA(model, 0.95, tau=10).attach(optimizer)

    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(training[torch.randint(len(training), (BATCH,), device=device)]).backward()
        optimizer.step()
        limit.lerp_(torch.where(optimizer.skipped, 2 * limit, 4 * optimizer.grad_norm), 0.05)
        if step % 100 == 0 or step == steps:
            with torch.no_grad():
                live, average = model(validation), ema.ema(validation)
            print(f"step {step}: validation loss {live:.3f}, of the average {average:.3f}")


if __name__ == "__main__":
    main()
