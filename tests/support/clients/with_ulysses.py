"""Ordinary scripts for DeepSpeed's sequence parallelism, which run unsplit without a launcher.

The arguments are `accelerate`, `trainer` or `sft`, a model, a stage, and the trainer's flags.
With `make`, it puts a tiny Llama in the place of the model that `make_model.py` has saved.
"""

import os
import sys

import accelerate
import datasets
import torch
import transformers
import trl
from accelerate.utils import DeepSpeedSequenceParallelConfig, ParallelismConfig

client, path, stage, *flags = sys.argv[1:]
ranks = int(os.environ.get("WORLD_SIZE", "1"))
config = parallelism = None
if ranks > 1:
    handler = DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
    parallelism = ParallelismConfig(
        sp_backend="deepspeed", sp_size=2, dp_replicate_size=ranks // 2, sp_handler=handler
    )
    config = {
        **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
        **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
        "zero_optimization": {"stage": int(stage), "stage3_param_persistence_threshold": 0},
        "zeroimpl": {"min_unit_size": 0, "timeout": 60},
    }
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True

prompts = [f"{n} plus {n % 5} is" + " just" * (n % 3) for n in range(8)]
answers = [f" {n + n % 5}" + "!" * (n % 4) for n in range(8)]
texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
tokenizer = transformers.AutoTokenizer.from_pretrained(path)


def collate(rows):
    batch = tokenizer(rows, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


if client == "make":
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "head_dim": 4}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 3, "initializer_range": 0.2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=101, **sizes))
    model.save_pretrained(path)
    history = []
elif client == "accelerate":
    accelerate.PartialState(cpu=True)
    plugin = config and accelerate.DeepSpeedPlugin(config, gradient_clipping=0.0)
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, parallelism_config=parallelism)
    model = transformers.AutoModelForCausalLM.from_pretrained(path).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(texts, batch_size=2, collate_fn=collate)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    history = []
    for batch in loader:
        if ranks == 1:
            loss = model(**batch).loss
        else:  # as in Accelerate's guide
            from deepspeed.runtime.utils import move_to_device
            from deepspeed.utils import groups
            from torch.distributed.nn.functional import all_gather

            batch, group = (
                move_to_device(batch, model.device),
                groups._get_sequence_parallel_group(),
            )
            labels = batch["shift_labels"]
            loss = model.loss_function(
                model(**batch).logits, None, model.module.config.vocab_size, shift_labels=labels
            )
            losses, counts = all_gather(loss, group), all_gather((labels != -100).sum(), group)
            loss = sum(losses[r] * counts[r] for r in range(2) if counts[r] > 0) / sum(counts)
        history.append({"loss": loss.item()})
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
else:
    Config = trl.SFTConfig if client == "sft" else transformers.TrainingArguments
    parsed = vars(transformers.HfArgumentParser(Config).parse_args(flags))
    arguments = Config(**parsed | {"deepspeed": config, "parallelism_config": parallelism})
    if client == "sft":
        data = datasets.Dataset.from_dict({"prompt": prompts, "completion": answers})
        trainer = trl.SFTTrainer(path, arguments, train_dataset=data, eval_dataset=data)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(path)
        trainer = transformers.Trainer(model, arguments, collate, texts, texts)
    trainer.train(arguments.resume_from_checkpoint)
    trainer.evaluate()
    trainer.save_model()
