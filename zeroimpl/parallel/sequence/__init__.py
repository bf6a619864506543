"""Sequence parallelism: the ranks of a group share one batch, and each has a slice of its tokens.

Only attention mixes tokens. Around it, an all-to-all trades a slice of the tokens with all heads
for all tokens with a slice of the heads, and another trades them back. That is Ulysses.

    exchange.py    the two all-to-alls, each of which is the other's backward
    heads.py       which heads a rank gets, and attention between the two all-to-alls
    interface.py   the same for the attention modules of Transformers
    ranges.py      attention under a mask that is never built whole
    masks.py       having Transformers give its masks that form
    traffic.py     how much they send, for `forecast`

With `sequence_parallel_size` alone, the engine does the slicing too:

    splitting.py   whether it does
    finding.py     the decoder and its blocks
    mixers.py      the modules of a block that mix tokens
    decoder.py     the decoder's forward on a slice of the tokens. Start here
    block.py       those of a block and its mixers
    call.py        what they know of the slice
    randomness.py  dropout's own random numbers for each slice
    same_batch.py  the check that a group has one batch
    sliced.py      the tensors outside the blocks, which have the shape of all tokens
    token_wise.py  the functions that run on those without gathering them
"""
