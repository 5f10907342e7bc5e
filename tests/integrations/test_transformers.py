import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from frameworks import Reference, assert_holds
from support import ROOT, SAVED, TORCHRUN, snapshot, unchanged

import torchfast
from torchfast.common import _files

accelerate, peft, transformers = map(pytest.importorskip, ("accelerate", "peft", "transformers"))
from torchfast.integrations.managed import ManagedEMA  # noqa: E402
from torchfast.integrations.transformers import EMACallback, MFUCallback, use_optimizer  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]
DATA = [
    {"input_ids": ids, "labels": ids}
    for ids in torch.randint(32, (24, 6), generator=torch.Generator().manual_seed(0))
]


@pytest.fixture(autouse=True)
def _forget_accelerates_settings():
    """It keeps them for the whole process."""
    with mock.patch.dict(os.environ):
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def gpt(lora=False):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if lora else model


class Looking(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.reference = Reference(model)

    def on_step_end(self, *args, **kwargs):
        self.reference.look()


class Run:
    def __init__(self, folder, lora=False, package=torchfast.optim, model=None, **options):
        defaults = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "use_cpu": True}
        defaults |= {"gradient_accumulation_steps": 2, "save_steps": 4, "disable_tqdm": True}
        self.model, self.looking = gpt(lora) if model is None else model, Looking()
        self.callback = EMACallback(decay=Reference.DECAY, tau=0, trainable_only=lora)
        self.trainer = transformers.Trainer(
            self.model,
            transformers.TrainingArguments(folder, **defaults | options),
            train_dataset=DATA,
            eval_dataset=DATA[:4],
            optimizer_cls_and_kwargs=(package.AdamW, {"lr": 0.05}),
            callbacks=[self.callback, self.looking],
        )

    def train(self, checkpoint=None):
        self.trainer.train(checkpoint and str(checkpoint))
        self.average = self.callback.ema.ema
        return self


@torch.no_grad()
def outputs(model):
    ids = torch.stack([each["input_ids"] for each in DATA[:4]])
    return model.eval()(ids)


def score(model, folder):
    """What a Trainer without the callback makes of these weights."""
    args = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True)
    return transformers.Trainer(model, args).evaluate(DATA[:4])["eval_loss"]


both_kinds = pytest.mark.parametrize("lora", [False, True])


@pytest.mark.parametrize(("package", "bf16"), [(torch.optim, False), (torchfast.optim, True)])
def test_one_update_for_each_step_and_evaluations_leave_training_alone(tmp_path, package, bf16):
    run = Run(tmp_path, package=package, bf16=bf16, eval_strategy="steps", eval_steps=3).train()
    assert run.callback.ema.updates == run.looking.reference.updates == 12
    assert_holds(run.average, run.looking.reference.average)
    plain = Run(tmp_path / "plain", package=package, bf16=bf16, eval_strategy="steps", eval_steps=3)
    plain.trainer.remove_callback(EMACallback)
    plain.trainer.train()
    assert unchanged(run.model, snapshot(plain.model))
    logged = [entry["eval_loss"] for entry in run.trainer.state.log_history if "eval_loss" in entry]
    assert logged[-1] == score(run.callback.ema.independent_copy(), tmp_path)


@both_kinds
def test_after_training_it_evaluates_predicts_and_ships_the_average(tmp_path, lora):
    run = Run(tmp_path, lora).train()
    live, expected = snapshot(run.model), outputs(run.average)
    assert run.trainer.evaluate()["eval_loss"] == score(run.average, tmp_path)
    torch.testing.assert_close(
        torch.tensor(run.trainer.predict(DATA[:4]).predictions), expected.logits
    )
    run.trainer.save_model(tmp_path / "shipped")
    if lora:
        run.callback.ema.independent_copy().merge_and_unload().save_pretrained(tmp_path / "merged")
        shipped = [peft.PeftModel.from_pretrained(gpt(), tmp_path / "shipped")]
    else:
        run.callback.ema.independent_copy().save_pretrained(tmp_path / "merged")
        shipped = [transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "shipped")]
    for model in (*shipped, transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(outputs(model).logits, expected.logits)
    assert unchanged(run.model, live) and not (tmp_path / "shipped/torchfast_ema.pt").exists()
    assert not torch.allclose(outputs(run.model).logits, expected.logits, atol=1e-3)


@both_kinds
def test_a_run_resumed_from_a_moved_checkpoint_equals_an_uninterrupted_one(tmp_path, lora):
    whole = Run(tmp_path / "whole", lora).train()
    shutil.move(tmp_path / "whole/checkpoint-4", tmp_path / "moved")
    resumed = Run(tmp_path / "resumed", lora).train(tmp_path / "moved")
    assert unchanged(resumed.model, snapshot(whole.model)) and resumed.callback.ema.updates == 12
    assert unchanged(resumed.average, snapshot(whole.average))
    (plain := Run(tmp_path / "plain", lora)).trainer.remove_callback(EMACallback)
    plain.trainer.train(str(tmp_path / "moved"))
    assert unchanged(plain.model, snapshot(whole.model))
    load = partial(peft.PeftModel.from_pretrained, gpt()) if lora else type(gpt()).from_pretrained
    saved = load(tmp_path / "whole/checkpoint-12/ema/model")
    torch.testing.assert_close(outputs(saved).logits, outputs(whole.average).logits)
    (tmp_path / "moved/torchfast_ema.pt").unlink()
    with pytest.warns(UserWarning, match="begins anew"):
        assert Run(tmp_path / "again", lora).train(tmp_path / "moved").callback.ema.updates == 8


@both_kinds
@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_is_the_weights_that_earned_the_score(tmp_path, lora, only_model):
    options = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
    options |= {"greater_is_better": True, "save_total_limit": 1, "save_only_model": only_model}
    run = Run(tmp_path, lora, **options).train()
    state = run.trainer.state
    assert state.best_global_step < 12
    assert run.trainer.evaluate()["eval_loss"] == state.best_metric
    assert score(run.model, tmp_path) == score(run.average, tmp_path) == state.best_metric


def test_a_second_trainer_evaluates_the_average_until_other_weights_are_loaded(tmp_path):
    run = Run(tmp_path).train()
    second = transformers.Trainer(run.model, run.trainer.args, callbacks=[run.callback])
    assert second.evaluate(DATA[:4])["eval_loss"] == score(run.average, tmp_path)
    run.model.load_state_dict(gpt().state_dict())
    with pytest.warns(UserWarning, match="used as they are"):
        assert second.evaluate(DATA[:4])["eval_loss"] == score(gpt(), tmp_path)
    second.model = gpt()
    with pytest.warns(UserWarning, match="not the one that was averaged"):
        second.save_model(tmp_path / "other")


class Logging(transformers.TrainerCallback):
    def on_optimizer_step(self, *args, **kwargs):
        """It may read the gradients, so the Trainer goes on clipping them."""


def clipping_trainer(folder, **options):
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    args = transformers.TrainingArguments(folder, max_steps=3, max_grad_norm=1e-3, **quiet)
    return transformers.Trainer(gpt(), args, train_dataset=DATA, **options)


@pytest.mark.parametrize("callbacks", [[], [Logging]])
@pytest.mark.parametrize(("limit", "skips"), [(0.01, 3), (1e3, 0)])
def test_steps_are_skipped_by_the_norm_before_clipping(tmp_path, callbacks, limit, skips):
    trainer = clipping_trainer(tmp_path, callbacks=callbacks)
    before = snapshot(trainer.model)
    use_optimizer(trainer, skip_grad_norm=limit)
    trainer.train()
    assert unchanged(trainer.model, before) == bool(skips)
    assert trainer.state.log_history[-1]["skipped_steps"] == skips


def test_skipping_by_a_norm_that_the_trainer_hides_is_refused(tmp_path):
    kind = torchfast.optim.AdamW, {"skip_grad_norm": 0.01}
    with pytest.raises(ValueError, match="first clips"):
        clipping_trainer(tmp_path, optimizer_cls_and_kwargs=kind).train()


def test_a_push_during_the_training_takes_the_average(tmp_path):
    with mock.patch.object(transformers.Trainer, "_push_from_checkpoint") as push:
        Run(tmp_path).train().trainer._push_from_checkpoint(str(tmp_path / "checkpoint-4"))
    push.assert_called_once_with(str(tmp_path / "checkpoint-4/ema/model"))


def test_two_callbacks_are_refused(tmp_path):
    (run := Run(tmp_path)).trainer.add_callback(EMACallback())
    with pytest.raises(ValueError, match="list of decays"):
        run.train()


def test_format_1_of_the_callbacks_state_opens():
    """The weight was 0 and then 4, at a decay of 0.75."""
    model = torch.nn.Linear(1, 1, bias=False)
    state = _files.load(SAVED / "callback-1.pt", "EMA checkpoint", 1)
    ema = ManagedEMA({"decay": 0.75, "tau": 0}).load(model, state, live_weights=True)
    assert (model.weight.item(), ema.ema.weight.item(), ema.updates) == (4, 1, 1)


def two_ranks(folder):
    whole = Run(folder / "whole", ddp_backend="gloo", save_steps=2).train()
    assert whole.callback.ema.updates == 6 and whole.trainer.args.world_size == 2
    assert_holds(whole.average, whole.looking.reference.average)
    torch.distributed.barrier()
    resumed = Run(folder / "resumed", ddp_backend="gloo").train(folder / "whole/checkpoint-2")
    assert unchanged(resumed.model, snapshot(whole.model))
    assert unchanged(resumed.average, snapshot(whole.average))


def test_two_ranks_of_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    done = subprocess.run(
        [*TORCHRUN, __file__, tmp_path], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr[-4000:]


def test_the_example_fine_tunes_a_pretrained_model(tmp_path):
    command = [sys.executable, ROOT / "examples/finetune.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    assert float(done.stdout.split("steps: ")[1].split("%")[0]) > 90
    assert (tmp_path / "finetuned/model.safetensors").exists()


if __name__ == "__main__":
    two_ranks(Path(sys.argv[1]))


def test_mfu_is_logged_and_changes_no_weight(tmp_path):
    options = {"logging_steps": 2, "gradient_checkpointing": True, "eval_strategy": "steps"}
    metered = Run(tmp_path / "a", eval_steps=3, **options)
    metered.trainer.add_callback(MFUCallback(1e9))
    metered.train()
    assert unchanged(
        metered.model, snapshot(Run(tmp_path / "b", eval_steps=3, **options).train().model)
    )
    logs = [log for log in metered.trainer.state.log_history if "loss" in log]
    per_token = 72 * 8**2 + 12 * 6 * 8 + 6 * 8 * 32
    assert len(logs) == 6
    for log in logs:
        assert log["mfu"] * 1e9 == pytest.approx(per_token * log["tokens_per_second"])
        assert log["hfu"] > 1.1 * log["mfu"]
        assert log["tokens_per_second"] == pytest.approx(6 * log["samples_per_second"])


def test_mfu_warns_that_it_does_not_count_a_trainers_own_loss(tmp_path):
    class TwoPasses(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(**inputs).loss + model(**inputs).loss

    options = transformers.TrainingArguments(
        tmp_path, max_steps=1, save_strategy="no", use_cpu=True
    )
    with pytest.warns(UserWarning, match="TwoPasses has its own compute_loss"):
        TwoPasses(gpt(), options, train_dataset=DATA, callbacks=[MFUCallback(1e9)]).train()


def test_mfu_of_a_model_under_fsdp2(tmp_path, process_group):
    from torch.distributed.fsdp import fully_shard

    def per_token(wrap):
        options = transformers.TrainingArguments(
            tmp_path, max_steps=2, logging_steps=2, save_strategy="no", use_cpu=True
        )
        trainer = transformers.Trainer(
            gpt(), options, train_dataset=DATA, callbacks=[meter := MFUCallback(1e9)]
        )
        wrap(trainer.model)
        trainer.train()
        return meter.latest.flops_per_second / meter.latest.tokens_per_second

    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
    assert per_token(lambda model: fully_shard(model, mesh=mesh)) == pytest.approx(per_token(id))


def muon_trainer(folder, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    rows = [{"input_ids": row, "labels": row, "id": "x"} for row in torch.randint(8, (8, 6))]
    settings = {"max_steps": 4, "save_steps": 2, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, **settings)
    model = transformers.LlamaForCausalLM(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    use_optimizer(trainer, torchfast.optim.Muon, lr=0.02, **options)
    return trainer


@pytest.mark.filterwarnings("error:only layers of known classes")
def test_muon_obeys_its_options_and_takes_its_example_from_the_data(tmp_path):
    groups = (
        muon_trainer(tmp_path, adjust_lr_fn="original", adamw_lr=3e-4)
        .create_optimizer()
        .param_groups
    )
    assert {(group["rule"], group["lr"]) for group in groups} == {("muon", 0.02), ("adamw", 3e-4)}
    [hidden] = [group for group in groups if group["rule"] == "muon"]
    assert hidden["adjust_lr_fn"] == "original" and len(hidden["params"]) == 7


def test_a_muon_state_without_names_and_with_other_groups_resumes_exactly(tmp_path):
    """Version 0.2 saved no names."""
    (earlier := muon_trainer(tmp_path, muon=["lm_head"])).train()
    state = torch.load(path := tmp_path / "checkpoint-2/optimizer.pt")
    for group in state["param_groups"]:
        del group["param_names"]
    torch.save(state, path)
    (resumed := muon_trainer(tmp_path / "second")).train(str(path.parent))
    torch.testing.assert_close(
        resumed.model.state_dict(), earlier.model.state_dict(), rtol=0, atol=0
    )
