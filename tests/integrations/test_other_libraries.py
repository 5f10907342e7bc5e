"""The callbacks and `use_optimizer` beside real libraries that change the model or the step."""

import os
import uuid
from unittest import mock

import pytest
import torch
from frameworks import Reference, assert_holds
from support import conv_net, in_ranks, perturb, snapshot, unchanged
from torch import nn

import torchfast

accelerate, peft, transformers = map(pytest.importorskip, ("accelerate", "peft", "transformers"))
from torchfast.integrations.transformers import EMACallback, use_optimizer  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore", "error::RuntimeWarning:torchfast"),
    pytest.mark.slow,
]
IDS = torch.randint(2, 64, (16, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in IDS]


@pytest.fixture(autouse=True)
def _forget_accelerates_settings():
    with mock.patch.dict(os.environ):
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))


def arguments(folder, kind=transformers.TrainingArguments, **options):
    usual = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 0.01, "bf16": False}
    quiet = {"save_strategy": "no", "report_to": [], "use_cpu": True, "disable_tqdm": True}
    return kind(str(folder), **usual | quiet | options)


def plain_trainer(folder, callbacks=(), model=None, **options):
    data = {"train_dataset": DATA, "eval_dataset": DATA[:2]}
    return transformers.Trainer(
        model or llama(), arguments(folder, **options), callbacks=list(callbacks), **data
    )


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate("epabcd")}, unk_token="p")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="e", pad_token="p"
    )


def dataset(**columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


@pytest.fixture
def _no_fingerprints(monkeypatch):
    """Some versions of dill and pyarrow cannot hash a table together."""
    hasher = pytest.importorskip("datasets").fingerprint.Hasher
    monkeypatch.setattr(hasher, "hash", lambda *_: uuid.uuid4().hex)


def sft_trainer(folder, callbacks=(), **options):
    trl = pytest.importorskip("trl")
    data = {"train_dataset": dataset(input_ids=IDS.tolist()), "processing_class": tokenizer()}
    return trl.SFTTrainer(
        llama(), arguments(folder, trl.SFTConfig, **options), callbacks=list(callbacks), **data
    )


def dpo_trainer(folder, callbacks=(), **options):
    trl = pytest.importorskip("trl")
    pairs = dataset(prompt=["a b", "c"] * 4, chosen=[" c d", " a"] * 4, rejected=[" a", " b b"] * 4)
    data = {"train_dataset": pairs, "processing_class": tokenizer(), "callbacks": list(callbacks)}
    return trl.DPOTrainer(llama(), llama(), arguments(folder, trl.DPOConfig, **options), **data)


def sentence_trainer(folder, callbacks=(), **options):
    st = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import losses, modules

    torch.manual_seed(0)
    parts = modules.StaticEmbedding(tokenizer(), embedding_dim=8), modules.Dense(8, 8)
    model = st.SentenceTransformer(modules=parts, device="cpu")
    options["learning_rate_mapping"] = {"embedding": 0.05}
    return st.SentenceTransformerTrainer(
        model,
        arguments(folder, st.SentenceTransformerTrainingArguments, **options),
        dataset(anchor=["a b", "c", "d", "b b"] * 2, positive=["b", "c d", "a d", "a"] * 2),
        loss=losses.MultipleNegativesRankingLoss(model),
        callbacks=list(callbacks),
    )


class Looking(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.reference = Reference(model)

    def on_step_end(self, *args, **kwargs):
        self.reference.look()


def averaging(**options):
    return EMACallback(decay=Reference.DECAY, tau=0, **options)


@torch.no_grad()
def logits(model):
    return model.eval()(IDS[:2]).logits


@pytest.mark.usefixtures("_no_fingerprints")
@pytest.mark.parametrize(
    ("make", "bf16"), [(sft_trainer, False), (sft_trainer, True), (dpo_trainer, False)]
)
def test_after_trl_the_average_computes_with_its_own_weights(tmp_path, make, bf16):
    (trainer := make(tmp_path, [callback := averaging()], bf16=bf16, neftune_noise_alpha=5)).train()
    with callback.ema.applied():
        expected = logits(trainer.model)
    assert not torch.allclose(logits(trainer.model), expected)
    exported = callback.ema.independent_copy()
    assert torch.equal(logits(callback.ema.ema), expected) and torch.equal(
        logits(exported), expected
    )
    assert torch.equal(exported.train()(IDS[:2]).logits, expected)  # without NEFTune's noise


def test_a_schedule_free_run_is_not_changed_and_resumes(tmp_path):
    pytest.importorskip("schedulefree")
    options = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "max_steps": 5}
    options |= {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "steps",
        "save_steps": 2,
    }
    trainers = [plain_trainer(tmp_path / str(i), [averaging()][:i], **options) for i in (0, 1)]
    for trainer in trainers:
        trainer.train()
        assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]
    (resumed := plain_trainer(tmp_path, [averaging()], **options)).train(
        f"{tmp_path}/1/checkpoint-2"
    )
    resumed.evaluate()
    assert all(
        unchanged(each.model, snapshot(trainers[0].model)) for each in (trainers[1], resumed)
    )


def test_the_average_follows_an_optimizer_that_never_calls_step(tmp_path):
    pytest.importorskip("lomo_optim")
    callback, looking = averaging(), Looking()
    plain_trainer(tmp_path, [callback, looking], optim="lomo", max_grad_norm=0).train()
    assert callback.ema.updates == looking.reference.updates == 4
    assert_holds(callback.ema.ema, looking.reference.average)


def test_a_callback_that_is_added_later_finds_the_checkpoint(tmp_path):
    (whole := plain_trainer(tmp_path, [averaging()], save_strategy="steps", save_steps=3)).train()
    (resumed := plain_trainer(tmp_path)).add_callback(callback := averaging())
    resumed.train(tmp_path / "checkpoint-3")
    assert callback.ema.updates == 4 and unchanged(resumed.model, snapshot(whole.model))


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_qlora_trains_resumes_runs_and_merges(tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    llama().save_pretrained(tmp_path / "base")

    def trained(callbacks, checkpoint=None):
        options = {"quantization_config": transformers.BitsAndBytesConfig(**{bits: True})}
        base = transformers.LlamaForCausalLM.from_pretrained(
            tmp_path / "base", device_map="cpu", **options
        )
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
        plain_trainer(tmp_path, callbacks, model, save_strategy="steps", save_steps=2).train(
            checkpoint
        )
        return model

    expected_live = logits(trained([]))
    trained([averaging(trainable_only=True)])
    model = trained([callback := averaging(trainable_only=True)], f"{tmp_path}/checkpoint-2")
    # With AVX-512 BF16, bitsandbytes repacks 4-bit weights in eval mode, which peft then misreads.
    merged = callback.ema.independent_copy().merge_and_unload()
    found = logits(callback.ema.ema)
    with callback.ema.applied():
        assert torch.equal(logits(model), found)
    assert (logits(merged) - found).norm() < 0.2 * found.norm()  # it is quantised again
    assert torch.equal(logits(model), expected_live) and callback.ema.updates == 4


@pytest.mark.usefixtures("_no_fingerprints")
@pytest.mark.parametrize("make", [sft_trainer, sentence_trainer])
def test_mfu_is_logged_by_other_trainers(tmp_path, make):
    from torchfast.integrations.transformers import MFUCallback

    make(tmp_path, [meter := MFUCallback(1e9)], logging_steps=2).train()
    assert meter.latest.mfu > 0 and meter.latest.tokens_per_second > 0


def logged_norms(trainer):
    return [entry["grad_norm"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.usefixtures("_no_fingerprints")
@pytest.mark.parametrize(
    ("make", "limit"),
    [(plain_trainer, 0.1), (plain_trainer, 0), (sft_trainer, 0.1), (sentence_trainer, 0.1)],
)
def test_use_optimizer_gives_the_stock_weights_and_norms_and_takes_the_norm_once(
    tmp_path, make, limit
):
    options = {"adam_beta1": 0.8, "adam_epsilon": 1e-3, "weight_decay": 0.3, "logging_steps": 1}
    options |= {"gradient_accumulation_steps": 2, "max_grad_norm": limit}
    (stock := make(tmp_path, **options)).train()
    use_optimizer(ours := make(tmp_path, [averaging()], **options | {"learning_rate": 9}))
    ours.args.learning_rate = 0.01  # as a search sets it
    with mock.patch.object(ours.accelerator, "clip_grad_norm_", side_effect=AssertionError):
        ours.train()
    assert type(torchfast.optim.unwrap(ours.optimizer)) is torchfast.optim.AdamW
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())
    assert logged_norms(ours) == pytest.approx(logged_norms(stock), rel=1e-4)


@pytest.mark.parametrize("kind", [torchfast.optim.AdamW, torchfast.optim.Muon])
def test_a_trainer_resumes_bit_for_bit_with_packed_moments(tmp_path, kind):
    def trained(checkpoint=None):
        trainer = plain_trainer(tmp_path, save_strategy="steps", save_steps=2)
        use_optimizer(trainer, kind, moments="packed")
        trainer.train(checkpoint)
        has_matrices = any("momentum_buffer" in state for state in trainer.optimizer.state.values())
        assert has_matrices == (kind is torchfast.optim.Muon)
        assert any("packed_moments_v1" in state for state in trainer.optimizer.state.values())
        return trainer.model.state_dict()

    torch.testing.assert_close(trained(), trained(f"{tmp_path}/checkpoint-2"), rtol=0, atol=0)


class SeesGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])


@pytest.mark.parametrize("why", ["a callback looks", "DeepSpeed"])
def test_the_trainer_keeps_the_clipping_where_the_step_cannot_take_it(tmp_path, why):
    (stock := plain_trainer(tmp_path, max_grad_norm=0.1, adam_epsilon=1e-3)).train()
    use_optimizer(ours := plain_trainer(tmp_path, adam_epsilon=1e-3), max_grad_norm=0.1)
    if why == "DeepSpeed":
        ours.create_optimizer()
        kind = mock.PropertyMock(return_value=accelerate.DistributedType.DEEPSPEED)
        with mock.patch.object(accelerate.Accelerator, "distributed_type", kind):
            assert not ours.create_optimizer.__self__._clips(ours.model)
        return
    ours.add_callback(callback := SeesGradients())
    ours.train()
    assert callback.norm == pytest.approx(0.1, rel=1e-3)
    assert torchfast.optim.unwrap(ours.optimizer).max_grad_norm is None
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


def test_use_optimizer_with_another_kind_a_new_model_each_time_and_bad_input(tmp_path):
    trainer = transformers.Trainer(None, arguments(tmp_path), train_dataset=DATA, model_init=llama)
    with pytest.raises(TypeError, match="momentun"):
        use_optimizer(trainer, torchfast.optim.SGD, momentun=0.9)
    with pytest.raises(TypeError, match="class of torchfast"):
        use_optimizer(trainer, torch.optim.SGD)
    use_optimizer(trainer, torchfast.optim.SGD, momentum=0.5)
    for rate in (0.1, 0.2):
        trainer.args.learning_rate = rate
        trainer.train()
        group = trainer.optimizer.param_groups[0]
        assert (group["initial_lr"], group["momentum"], group["max_grad_norm"]) == (rate, 0.5, 1)
    with pytest.raises(ValueError, match="has an optimizer already"):
        use_optimizer(trainer)


@pytest.mark.parametrize("is_partly_frozen", [False, True])
def test_the_state_of_diffusers_loads_and_the_average_goes_on_as_theirs(is_partly_frozen):
    model = conv_net()
    model[0].requires_grad_(not is_partly_frozen)
    trained = [p for p in model.parameters() if p.requires_grad]
    theirs = pytest.importorskip("diffusers.training_utils").EMAModel(trained, 0.9)
    ema = torchfast.ModelEMA(model, torchfast.ema.RationalRamp(0.9), start=1)
    for step in range(6):
        perturb(model)
        theirs.step(trained)
        ema.load_state_dict(theirs.state_dict()) if step == 3 else ema.update()
    found = [
        a for a, p in zip(ema.ema.parameters(), model.parameters(), strict=True) if p.requires_grad
    ]
    torch.testing.assert_close(found, theirs.shadow_params)
    with pytest.raises(ValueError, match="1 shadow_params, but the model has 5"):
        ema.load_state_dict(theirs.state_dict() | {"shadow_params": theirs.shadow_params[:1]})


def around_the_root_only():
    from torch.distributed.fsdp import FullyShardedDataParallel

    from torchfast.integrations.managed import ManagedEMA

    for use_orig_params in (False, True):
        model, options = nn.Sequential(nn.Linear(4, 4)), {"use_orig_params": use_orig_params}
        outer = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
        with pytest.raises(TypeError, match="use fully_shard"):
            ManagedEMA({}).start(model, [torch.optim.SGD(outer.parameters())], outer)


def test_fsdp1_around_the_root_is_refused():
    in_ranks(1, around_the_root_only)
