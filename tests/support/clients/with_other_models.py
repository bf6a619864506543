"""Ordinary Trainer scripts for other kinds of model: a kind, a folder, and the Trainer's flags.

With `--do_train` unset, it saves a tiny model of that kind in the folder.
"""

import sys

import peft
import torch
import transformers as hf

kind, folder, *flags = sys.argv[1:]
(arguments,) = hf.HfArgumentParser(hf.Seq2SeqTrainingArguments).parse_args_into_dataclasses(flags)
hf.set_seed(0)
tokens = torch.randint(3, 30, (14, 9))  # so that an epoch ends in the middle of a step
examples = [{"input_ids": row, "labels": row} for row in tokens]
sizes = {"vocab_size": 31, "hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2}
sizes |= {"num_attention_heads": 2}


def experts():
    """Loading converts its weights, its ranks choose different experts, and it gets new tokens."""
    if not arguments.do_train:
        config = hf.MixtralConfig(**sizes, num_key_value_heads=1, num_local_experts=4)
        return hf.MixtralForCausalLM(config)
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    hf.set_seed(0)
    model.resize_token_embeddings(35)
    return model


def classifier():
    """Its head is not in the files, and PEFT trains a copy of it."""
    if not arguments.do_train:
        dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        return hf.BertModel(hf.BertConfig(**sizes, **dropout))
    for example in examples:
        example["labels"] = example["labels"][0] % 2
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    hf.set_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2))


def translator():
    """It generates when it is evaluated."""
    if not arguments.do_train:
        shape = {"d_model": 12, "d_kv": 5, "d_ff": 20, "num_layers": 2, "num_heads": 2}
        config = hf.T5Config(vocab_size=31, **shape, dropout_rate=0.0, decoder_start_token_id=0)
        return hf.T5ForConditionalGeneration(config)
    arguments.predict_with_generate, arguments.generation_max_length = True, 6
    return hf.AutoModelForSeq2SeqLM.from_pretrained(folder)


model, history = globals()[kind](), []
if arguments.do_train:
    trainer = hf.Seq2SeqTrainer(
        model,
        arguments,
        train_dataset=examples[2:],
        eval_dataset=examples[:2],
        compute_metrics=lambda result: {"sum": float(abs(result.predictions).sum())},
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_model()
else:
    model.save_pretrained(folder)
