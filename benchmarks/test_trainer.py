"""The Trainer of transformers, from the end of a backward pass to the end of the step."""

import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments

from torchfast.integrations.transformers import EMACallback, use_optimizer


def test_clipping_and_step(race, tmp_path):
    def step_of(is_ours):
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        model, ids = BertForMaskedLM(BertConfig(**sizes)), torch.arange(8)
        options = {"max_steps": 1, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
        data = [{"input_ids": ids, "labels": ids}]
        trainer = Trainer(model, TrainingArguments(tmp_path, **options), train_dataset=data)
        if is_ours:
            use_optimizer(trainer)
            trainer.add_callback(callback := EMACallback())
        trainer.train()
        if is_ours:
            callback.ema.attach(trainer.optimizer)  # as it was during `train`
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)

        def step():  # the Trainer's own three calls
            trainer._get_grad_norm(model, grad_norm=trainer._clip_grad_norm(model))
            trainer.optimizer.step()

        return step

    baselines = {"the stock Trainer's, without an EMA": step_of(False)}
    race("Trainer's clipping and step with an EMA, MiniLM-L6", step_of(True), baselines, must=1)
