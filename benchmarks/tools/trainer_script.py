"""An ordinary Transformers script, which knows of no library behind its `--deepspeed` flag.

It fine-tunes a causal language model on the topics of Python's own help, and takes every flag of
`TrainingArguments`.
"""

from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
import transformers


@dataclass
class Options:
    model: str = "distilbert/distilgpt2"
    length: int = 64
    lora: bool = False


parser = transformers.HfArgumentParser((Options, transformers.TrainingArguments))
options, arguments = parser.parse_args_into_dataclasses()
transformers.set_seed(arguments.seed)

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokens = tokenizer(topics["specialnames"][:20_000], verbose=False)["input_ids"]
rows = torch.tensor(tokens).split(options.length)[:-1]
examples = [{"input_ids": row, "labels": row} for row in rows]

no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
model = transformers.AutoModelForCausalLM.from_pretrained(options.model, **no_dropout)
if options.lora:
    import peft

    transformers.set_seed(arguments.seed)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True)
    model = peft.get_peft_model(model, adapters)

trainer = transformers.Trainer(
    model, arguments, train_dataset=examples[4:], eval_dataset=examples[:4]
)
if arguments.do_train:
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    trainer.save_model()
if arguments.do_eval:
    trainer.evaluate()
trainer.save_state()
