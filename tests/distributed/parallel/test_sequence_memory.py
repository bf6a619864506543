"""What a rank of a sequence group holds: its share of the activations, and no mask of S x S."""

import pytest
import torch
from oracle import Twins, seeded, sgd
from ranks import on_ranks
from tiers import slow

from zeroimpl import ZeroEngine

SIZES = {"hidden_size": 64, "intermediate_size": 256, "head_dim": 8, "vocab_size": 128}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4}


def long_batch(kind, tokens):
    ids = torch.randint(3, 50, (1, tokens), generator=seeded(0, 0))
    given, places = {"input_ids": ids, "labels": ids, "use_cache": False}, torch.arange(tokens)
    if kind == "padded":
        given["attention_mask"] = ((places > 20) & (places < tokens - 70))[None]
    elif kind == "packed":
        given["position_ids"] = (places % (tokens // 2 - 9))[None]
    return given


def peak_bytes(model, backward, kind):
    from live_bytes import LiveBytes

    backward(model(**long_batch(kind, 131)).loss)  # allocates the gradients, and loads code
    given = long_batch(kind, 1024)
    with LiveBytes() as live:
        backward(model(**given).loss)
    return live.peak


@pytest.mark.parametrize(
    ("ranks", "kind", "recomputed"),
    [
        (2, "packed", False),
        (4, "padded", True),
        slow(2, "whole", True),
        slow(4, "whole", False),
        slow(4, "packed", True),
        slow(2, "padded", False),
        slow(4, "window", False),
    ],
)
@on_ranks()
def test_activations_fall_in_proportion(ranks, kind, recomputed):
    """The measure is a plain process with no mask. With one, it would need far more."""
    from long_context import causal_lm, config

    plain = causal_lm(**SIZES)
    model = causal_lm("mistral", **SIZES, sliding_window=50) if kind == "window" else None
    model = model or causal_lm(**SIZES)
    for each in (plain, model) if recomputed else ():
        each.activation_checkpointing_enable({"use_reentrant": False})
    engine = ZeroEngine(model, config(3, ranks, gradient_accumulation_steps=2), optimizer=sgd)
    share = peak_bytes(plain, torch.Tensor.backward, "whole") / ranks
    assert 0.85 * share < peak_bytes(engine, engine.backward, kind) < 1.15 * share


@pytest.mark.parametrize(
    ("family", "reentrant", "compiled"),
    [("mistral", False, False), slow("gpt2", True, False), slow("llama", None, True)],
)
@on_ranks(2)
def test_training_under_long_masks_gives_the_plain_result(family, reentrant, compiled):
    """GPT-2 passes its mask through the checkpoint by position."""
    from long_context import causal_lm, config

    model = causal_lm(family, "sdpa", max_position_embeddings=300)
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    twins = Twins(model, config(3, gradient_clipping=1.0), sgd)
    for block in model.model.layers if compiled else ():
        block.compile(backend="aot_eager")

    def loss(model, rank, step):
        return model(**long_batch(("packed", "padded")[step % 2], 299)).loss

    twins.train(loss, 2)
