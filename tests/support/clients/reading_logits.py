"""A Trainer script whose smoothed loss and whose metric read the logits."""

import sys

import torch
import transformers

path, *flags = sys.argv[1:]
parser = transformers.HfArgumentParser(transformers.TrainingArguments)
(arguments,) = parser.parse_args_into_dataclasses(flags)
transformers.set_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(path)
examples = [{"input_ids": row, "labels": row} for row in torch.randint(3, 40, (16, 13))]
held_out = [{key: row[: 5 + 4 * (n % 2)] for key, row in examples[n].items()} for n in range(4)]


def metrics(found):
    return {"largest": float(found.predictions.max(-1)[found.label_ids != -100].mean())}


trainer = transformers.Trainer(
    model, arguments, train_dataset=examples, eval_dataset=held_out, compute_metrics=metrics
)
trainer.train()
trainer.evaluate()
