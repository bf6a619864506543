"""An ordinary Trainer script for a mixture, which trains, evaluates, generates and saves."""

from dataclasses import dataclass

import torch
import transformers


@dataclass
class Options:
    model: str
    lora: bool = False


parser = transformers.HfArgumentParser((Options, transformers.TrainingArguments))
options, arguments = parser.parse_args_into_dataclasses()
transformers.set_seed(arguments.seed)
rows = torch.randint(3, 60, (28, 6))
examples = [{"input_ids": row, "labels": row} for row in rows]

model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
if options.lora:
    import peft

    transformers.set_seed(arguments.seed)
    weights = ["experts.gate_up_proj", "experts.down_proj"]
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=weights)
    adapters.task_type = "CAUSAL_LM"
    model = peft.get_peft_model(model, adapters)

samples = []


class Sample(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.is_world_process_zero and state.global_step == 1:
            samples.extend(model.generate(input_ids=rows[:1], max_new_tokens=2)[0].tolist())


trainer = transformers.Trainer(
    model, arguments, train_dataset=examples[4:], eval_dataset=examples[:4], callbacks=[Sample]
)
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
trainer.evaluate()
tokens = 6 - 4 * arguments.process_index
notes = model.generate(input_ids=rows[:1], max_new_tokens=tokens, min_new_tokens=tokens)[0].tolist()
notes += samples
if trainer.is_world_process_zero():
    model.save_pretrained(f"{arguments.output_dir}/alone")
trainer.accelerator.wait_for_everyone()
trainer.save_model()
