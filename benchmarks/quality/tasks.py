"""Three small trainings whose final loss shows what an optimizer costs or gains.

A task's model takes a batch and returns its loss. A seed fixes the first weights and the batches.
"""

import math
import re
import sysconfig
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F


def python_source():
    folder = Path(sysconfig.get_path("stdlib"))
    return "".join(path.read_text("utf-8") for path in sorted(folder.glob("*.py")))


class Task:
    steps: int
    lr: float
    batch_size: int
    rows: torch.Tensor

    def split(self, rows, held_out):
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        self.rows = rows[held_out:]
        self.validation = self.prepare(rows[:held_out], torch.Generator().manual_seed(0))

    def prepare(self, rows, generator):
        return (rows,)

    def batch(self, generator):
        chosen = torch.randint(len(self.rows), (self.batch_size,), generator=generator)
        return self.prepare(self.rows[chosen], generator)


class Transformer(nn.Module):
    def __init__(self, words, length, width=64):
        super().__init__()
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(length, width)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, **options) for _ in range(2)
        )
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        for table in (self.words, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, rows):
        hidden = self.words(rows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(hidden.shape[1])
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return F.cross_entropy(self.output(self.norm(hidden)).flatten(0, 1), rows[:, 1:].flatten())


class LanguageModel(Task):
    """Pretrains a transformer of 0.23M parameters on the words of Python's standard library."""

    steps, lr, batch_size, words, length = 1200, 4e-3, 16, 1024, 24

    def __init__(self):
        text = re.findall(r"\w+|\S|\n", python_source())
        common = Counter(text).most_common(self.words - 1)
        numbers = {word: number for number, (word, _) in enumerate(common, 1)}
        tokens = torch.tensor([numbers.get(word, 0) for word in text])
        self.split(tokens.unfold(0, self.length + 1, self.length + 1), 2048)

    def model(self):
        return Transformer(self.words, self.length)


class Classifier(nn.Sequential):
    def forward(self, images, labels):
        return F.cross_entropy(super().forward(images), labels)


class ConvNet(Task):
    """Pretrains a conv net of 35,000 parameters on scikit-learn's digits, under heavy noise.

    The noise is drawn anew for each batch, so the loss stays well above 0.
    """

    steps, lr, batch_size = 1000, 4e-3, 32

    def __init__(self):
        from sklearn.datasets import load_digits

        pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
        self.split(torch.cat([pixels / 16, labels[:, None]], 1).float().repeat(10, 1), 8192)

    def prepare(self, rows, generator):
        images = rows[:, :-1].view(-1, 1, 8, 8)
        return images + 0.7 * torch.randn(images.shape, generator=generator), rows[:, -1].long()

    def model(self):
        layers = []
        for inputs, outputs, stride in ((1, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2)):
            conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            layers += [conv, nn.BatchNorm2d(outputs), nn.GELU()]
        return Classifier(*layers, nn.Flatten(), nn.Linear(256, 10))


class MaskedWords(nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, inputs, is_masked, targets):
        hidden = self.bert.bert(inputs).last_hidden_state
        return F.cross_entropy(self.bert.cls(hidden[is_masked]), targets)


class FineTuning(Task):
    """Fine-tunes the pretrained BERT-Tiny on Python's standard library, to fill in masked words.

    For speed, its vocabulary is cut to the 2,048 tokens that are most common there.
    """

    steps, lr, batch_size, words, length = 400, 3e-4, 16, 2048, 24
    checkpoint = "google/bert_uncased_L-2_H-128_A-2"

    def __init__(self):
        from transformers import AutoModelForMaskedLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.checkpoint)
        lines = tokenizer(python_source().splitlines(), add_special_tokens=False).input_ids
        text = [token for line in lines for token in line]
        common = [token for token, _ in Counter(text).most_common(self.words - 3)]
        kept = [tokenizer.pad_token_id, tokenizer.mask_token_id, tokenizer.unk_token_id, *common]
        numbers = {token: number for number, token in enumerate(kept)}
        tokens = torch.tensor([numbers.get(token, 2) for token in text])
        self.split(tokens.unfold(0, self.length, self.length), 4096)

        dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        whole = AutoModelForMaskedLM.from_pretrained(self.checkpoint, **dropouts)
        self._config, size = whole.config, whole.config.vocab_size
        self._config.vocab_size = self.words
        self._weights = {k: v[kept] if len(v) == size else v for k, v in whole.state_dict().items()}

    def prepare(self, rows, generator):
        is_masked = torch.rand(rows.shape, generator=generator) < 0.15
        return rows.masked_fill(is_masked, 1), is_masked, rows[is_masked]

    def model(self):
        from transformers import AutoModelForMaskedLM

        bert = AutoModelForMaskedLM.from_config(self._config)
        bert.load_state_dict(self._weights)
        return MaskedWords(bert)


TASKS = {"language model": LanguageModel, "conv net": ConvNet, "fine-tuning": FineTuning}


def final_loss(task, make_optimizers, seed, dtype=torch.float32, steps=None):
    """The validation loss after a warm-up and a cosine decay, with gradients clipped to 1.

    The weights and gradients have `dtype`. The passes compute in float32 on a cast of them, since
    most CPUs are slow in bfloat16.
    """
    torch.manual_seed(seed)
    model, generator, steps = task.model(), torch.Generator().manual_seed(seed), steps or task.steps
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    parameters = dict(model.named_parameters())

    def loss_of(batch):
        return torch.func.functional_call(
            model, {k: p.float() for k, p in parameters.items()}, batch
        )

    def share_of_lr(step):
        return min(1, 20 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2

    optimizers = make_optimizers(model)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, share_of_lr) for each in optimizers]
    for _ in range(steps):
        model.zero_grad()
        loss_of(task.batch(generator)).backward()
        nn.utils.clip_grad_norm_(parameters.values(), 1, foreach=True)
        for each in (*optimizers, *schedulers):
            each.step()
    model.eval()
    with torch.no_grad():
        return loss_of(task.validation).item()
