"""Save a tiny GPT-2, with a tokenizer of single characters, to a folder."""

import string
import sys

import tokenizers
import torch
import transformers

vocabulary = {token: number for number, token in enumerate(["<end>", *string.printable])}
characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<end>"))
characters.decoder = tokenizers.decoders.Fuse()
special = {"eos_token": "<end>", "pad_token": "<end>"}
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters, **special)
tokenizer.save_pretrained(sys.argv[1])

torch.manual_seed(0)
sizes = {"vocab_size": len(vocabulary), "n_positions": 47, "n_embd": 18, "n_layer": 4, "n_head": 3}
dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
config = transformers.GPT2Config(**sizes, **dropout, bos_token_id=0, eos_token_id=0)
model = transformers.GPT2LMHeadModel(config)
with torch.no_grad():
    for param in model.parameters():  # so that one which was initialised, and not loaded, shows
        param.add_(torch.randn_like(param), alpha=0.1)
model.save_pretrained(sys.argv[1])
history = []
