"""`Trainer` with a schedule-free optimizer, whose modes it switches through Accelerate."""

import sys
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).parents[1]))
from foreign_optimizers import ScheduleFree

parser = transformers.HfArgumentParser(transformers.TrainingArguments)
parser.add_argument("--model")
arguments, options = parser.parse_args_into_dataclasses()
model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
rows = torch.randint(model.config.vocab_size, (16, 11), generator=torch.Generator().manual_seed(0))
data = [{"input_ids": row, "labels": row} for row in rows]
trainer = transformers.Trainer(
    model,
    arguments,
    train_dataset=data,
    eval_dataset=data[:4],
    optimizer_cls_and_kwargs=(ScheduleFree, {}),
)
trainer.train(arguments.resume_from_checkpoint)
