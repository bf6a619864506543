"""Ordinary TRL scripts: `sft`, `dpo` or `grpo`, a model, and the flags of that trainer's config."""

import sys

import datasets
import transformers
import trl

method, path, *flags = sys.argv[1:]
prompts = [f"{n} plus {n % 5} is" + " just" * (n % 3) for n in range(16)]
right = [f" {n + n % 5}" + "!" * (n % 4) for n in range(16)]
wrong = [f" not {n}" for n in range(16)]


def vowels(completions, **_):
    return [float(sum(map(text.count, "aeiou"))) for text in completions]


Trainer, Config, columns, more = {
    "sft": (trl.SFTTrainer, trl.SFTConfig, {"completion": right}, {}),
    "dpo": (trl.DPOTrainer, trl.DPOConfig, {"chosen": right, "rejected": wrong}, {}),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig, {}, {"reward_funcs": vowels}),
}[method]
(config,) = transformers.HfArgumentParser(Config).parse_args_into_dataclasses(flags)
dataset = datasets.Dataset.from_dict({"prompt": prompts, **columns})
trainer = Trainer(model=path, args=config, train_dataset=dataset, **more)
trainer.train()
