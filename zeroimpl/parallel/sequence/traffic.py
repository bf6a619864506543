"""What the all-to-alls of a sliced decoder send, worked out from the shapes. `forecast` uses it."""

from typing import Any

from zeroimpl.distributed.topology import RankGroup, Sent
from zeroimpl.parallel.sequence.exchange import even_spans
from zeroimpl.parallel.sequence.finding import Decoder


def sent_by_blocks(decoder: Decoder, group: RankGroup, batch: int, length: int) -> Sent:
    """Return the elements that this rank sends in one forward and its backward.

    Whatever a rank needs of a token comes from that token's rank once, and goes back once: a whole
    mixer's input, or the rank's heads of the query, the keys, the values and the output.
    """
    lengths, sent = [len(span) for span in even_spans(length, group.size)], Sent()
    whole = [decoder.module.config.hidden_size] * group.size
    for mixer in (mixer for of_block in decoder.mixers.values() for mixer in of_block):
        widths = _widths_of_heads(mixer.module, group.size) if mixer.is_split else whole
        sent += group.uneven([lengths[group.rank] * width for width in widths])
        sent += group.uneven([tokens * widths[group.rank] for tokens in lengths])
    return sent * batch


def _widths_of_heads(attention: Any, ranks: int) -> list[int]:
    """Return how many elements of a token each rank has between the two all-to-alls."""
    config = attention.config
    heads, each = config.num_attention_heads, getattr(attention, "num_key_value_groups", 1)
    width = getattr(attention, "head_dim", None) or config.hidden_size // heads
    both = sum(getattr(attention, name, width) for name in ("qk_head_dim", "v_head_dim"))
    spans = even_spans(heads, ranks)
    return [both * (len(span) + -(-span.stop // each) - span.start // each) for span in spans]
