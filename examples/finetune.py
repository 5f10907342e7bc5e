"""Fine-tunes a pretrained MiniLM to tell reviews of films from reviews of food, with an EMA.

    pip install ".[transformers]"
    python examples/finetune.py

The sentences are made from templates, and those of the evaluation use nouns that training lacks.
"""

import argparse
import itertools

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

from torchfast.integrations.transformers import EMACallback, use_optimizer

TOPICS = {
    "film": [
        "plot",
        "director",
        "soundtrack",
        "sequel",
        "cast",
        "trailer",
        "screenplay",
        "actress",
    ],
    "food": ["soup", "dessert", "sauce", "bread", "steak", "salad", "pasta", "omelette"],
}
OPINIONS = ["wonderful", "dull", "better than I expected", "hard to forget"]
TEMPLATES = ["The {} was {}.", "I found the {} {}.", "Everyone called the {} {}."]


def examples(tokenizer, nouns: slice):
    return [
        {**tokenizer(template.format(noun, opinion)), "label": label}
        for label, words in enumerate(TOPICS.values())
        for noun, opinion, template in itertools.product(words[nouns], OPINIONS, TEMPLATES)
    ]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--out", default="finetuned")
    options = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSequenceClassification.from_pretrained(
        options.model, id2label=dict(enumerate(TOPICS))
    )
    averaging = EMACallback(decay=0.9, tau=5)
    trainer = Trainer(
        model,
        TrainingArguments(
            options.out,
            num_train_epochs=2,
            per_device_train_batch_size=16,
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=1,
            load_best_model_at_end=True,
            learning_rate=1e-4,
        ),
        train_dataset=examples(tokenizer, slice(5)),
        eval_dataset=examples(tokenizer, slice(5, None)),
        processing_class=tokenizer,
        compute_metrics=accuracy,
        callbacks=[averaging],
    )
    use_optimizer(trainer)  # clipping, the step and the EMA in one pass
    trainer.train()
    trainer.save_model()
    score = trainer.evaluate()["eval_accuracy"]
    print(f"accuracy of the average after {averaging.ema.updates} steps: {score:.1%}")
    print(f"it is saved in {options.out}")


if __name__ == "__main__":
    main()
