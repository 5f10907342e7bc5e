import pytest
import thop
import torch
from torch.utils.flop_counter import FlopCounterMode
from workloads import build

import torchfast
from torchfast.dry_run import meta_kernels
from torchfast.flops import counter


def test_a_million_rnn_configurations(race):
    def between(low, high):
        return torch.randint(low, high + 1, (1_000_000,))

    sizes = between(16, 1024), between(16, 2048), between(1, 512)
    options = {"num_layers": between(1, 6), "bidirectional": between(0, 1)}

    def count():
        return torchfast.rnn_flops_array("LSTM", *sizes, **options)

    def reference():
        with torchfast.use_backend("torch"):
            return count()

    race(
        "a million RNN configurations",
        count,
        {"the reference implementation": reference},
        must=3,
        aim=10,
    )


def race_count(race, name, model, x, **options):
    baselines = {"ultralytics-thop": lambda: thop.profile(model, (x,), verbose=False)}
    race(f"`count_flops`, {name}", lambda: torchfast.count_flops(model, x), baselines, **options)


def test_count_a_large_lstm(race):
    model = torch.nn.Sequential(torch.nn.LSTM(512, 1024, 4, bidirectional=True))
    race_count(race, "4-layer BiLSTM", model, torch.randn(200, 16, 512), must=1000, rounds=5)


@pytest.mark.parametrize("batch", [1, 8])
def test_count_resnet(race, batch):
    goal = {"must": 5, "aim": 20, "rounds": 15} if batch == 1 else {"rounds": 3}
    model, x = build("ResNet-50").eval(), torch.randn(batch, 3, 224, 224)
    race_count(race, f"ResNet-50, batch {batch}", model, x, **goal)


def forget_shapes():
    """Leaves a count as on its first call, but for the imports."""
    meta_kernels._results.clear()
    counter._calls.clear()


def race_on_meta(race, name, model, x, first_call, backward=False, **options):
    """Neither side computes. torch's counter remembers nothing between calls."""

    def torchs():
        with FlopCounterMode(display=False), torch.set_grad_enabled(backward):
            output = model(x.to("meta"))
            if backward:
                output.logits.sum().backward()

    race(
        f"`count_flops`, {name} on meta, {'first' if first_call else 'repeated'} call",
        lambda: torchfast.count_flops(model, x, backward=backward),
        {"`FlopCounterMode`": torchs},
        prepare=forget_shapes if first_call else None,
        **options,
    )


@pytest.mark.parametrize(("first_call", "must"), [(True, 3.8), (False, 8)])
def test_count_resnet_on_meta(race, first_call, must):
    model, x = build("ResNet-50").eval().to("meta"), torch.empty(1, 3, 224, 224, device="meta")
    race_on_meta(race, "ResNet-50", model, x, first_call, must=must, rounds=15)


@pytest.mark.parametrize("first_call", [True, False])
def test_count_llama_on_meta(race, first_call):
    import transformers

    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    tokens = torch.zeros(1, 8192, dtype=torch.long)
    race_on_meta(race, "Llama-3-8B with backward", model, tokens, first_call, True, rounds=3)


def test_count_memory_of_llama(race):
    """MemTracker runs two steps, since the first makes the optimizer's state."""
    import transformers
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    def parts():
        sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
        config = transformers.LlamaConfig(num_hidden_layers=2, **sizes)
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        return model, torch.zeros(1, 8192, dtype=torch.long)

    model, tokens = parts()
    options = {"optimizer": torch.optim.AdamW(model.parameters()), "device": "cpu"}
    with (mode := FakeTensorMode(allow_non_fake_inputs=True)):
        fake = transformers.LlamaForCausalLM(model.config)
        ids = torch.zeros_like(tokens)

    def tracked():
        optimizer, tracker = torch.optim.AdamW(fake.parameters()), MemTracker()
        with mode:
            tracker.track_external(fake, optimizer)
            with tracker:
                for _ in range(2):
                    fake(ids, labels=ids).loss.backward()
                    optimizer.step(), optimizer.zero_grad(), tracker.reset_mod_stats()

    race(
        "`count_memory`, two layers of Llama-3-8B, first call",
        lambda: torchfast.count_memory(model, tokens, {"labels": tokens}, **options),
        {"`MemTracker` on fake tensors": tracked},
        prepare=forget_shapes,
        rounds=5,
    )
