"""The model and the text for finetune.py. Nothing here is specific to zeroimpl."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import huggingface_hub
import torch
import torch.distributed as dist
import transformers
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

PRETRAINED = "distilbert/distilgpt2"
HUB_PATIENCE = 10  # seconds


@dataclass(frozen=True)
class Recipe:
    """How to feed and train a model."""

    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    lr: float
    steps: int
    batch_size: int  # sequences a rank
    sample_tokens: int
    context: int = 128  # tokens a sequence


def load_text() -> tuple[str, str]:
    """Text to train on, and every tenth topic to hold out.

    Topics quote one another at length, so held-out paragraphs leave the training text.
    """
    names = sorted(topics)

    def paragraphs(chosen: list[str]) -> dict[str, None]:
        parts = (part for name in chosen for part in topics[name].split("\n\n"))
        return dict.fromkeys(" ".join(part.split()) for part in parts)

    held_out = paragraphs(names[::10])
    training = [part for part in paragraphs(names) if part not in held_out]
    return "\n".join(training), "\n".join(held_out)


def load_recipe(say: Callable[[str], None]) -> tuple[GPT2LMHeadModel, Recipe]:
    """The pretrained model if every rank can load it, and otherwise a small new one."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()

    say(f"Loading {PRETRAINED} ...")
    loaded = _pretrained(download=False)
    if loaded is None and _hub_answers():
        say("Downloading it from the model hub ...")
        loaded = _pretrained(download=True)
    everywhere = torch.tensor(int(loaded is not None))
    if dist.is_initialized():
        dist.all_reduce(everywhere, dist.ReduceOp.MIN)
    if loaded is not None and everywhere:
        return loaded
    say("It is not cached, and no model hub in reach serves it.")
    say("Training a small byte-level model from scratch instead.")
    return _from_scratch()


def _hub_answers() -> bool:
    """Ask once, with a deadline: on a dead network, a download retries for minutes."""
    answered = threading.Event()

    def ask() -> None:
        url = huggingface_hub.hf_hub_url(PRETRAINED, "config.json")
        # Which errors a failed request raises depends on the hub client's HTTP library.
        with contextlib.suppress(Exception):
            huggingface_hub.get_hf_file_metadata(url, timeout=HUB_PATIENCE)
            answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(HUB_PATIENCE)
    return answered.is_set()


def _pretrained(download: bool) -> tuple[GPT2LMHeadModel, Recipe] | None:
    try:
        model = GPT2LMHeadModel.from_pretrained(PRETRAINED, local_files_only=not download)
        tokenizer = AutoTokenizer.from_pretrained(PRETRAINED, local_files_only=not download)
    except (OSError, ValueError):
        return None
    if len(tokenizer) != model.config.vocab_size:  # only the weights were cached
        return None
    recipe = Recipe(
        tokenizer.encode, tokenizer.decode, lr=1e-4, steps=45, batch_size=1, sample_tokens=24
    )
    return model, recipe


def _from_scratch() -> tuple[GPT2LMHeadModel, Recipe]:
    recipe = Recipe(
        encode=lambda text: list(text.encode()),
        decode=lambda ids: bytes(ids).decode(errors="ignore"),
        lr=2e-3,
        steps=350,
        batch_size=8,
        sample_tokens=80,
    )
    config = GPT2Config(
        vocab_size=256,
        n_positions=recipe.context,
        n_embd=128,
        n_layer=3,
        n_head=4,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    return GPT2LMHeadModel(config), recipe
