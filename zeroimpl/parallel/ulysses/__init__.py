"""Sequence parallelism for scripts that slice each batch themselves, with DeepSpeed's classes.

The all-to-alls are those of `parallel/sequence`. What differs is that the script holds the slices,
and so each rank's loss is its own share of the batch's. `zeroimpl.sequence` has the public names.

    attention.py       `DistributedAttention`, for a model that the script has written
    hugging_face.py    `UlyssesSPAttentionHF`, for Transformers' models
    call.py            one forward of such a model, and its masks
    routers.py         the auxiliary loss of such a mixture
    loader.py          `UlyssesSPDataLoaderAdapter`, which slices the batches
    meetings.py        where the ranks meet: in an engine's schedule, or in a group of torch's
    slices.py          what an engine adds for such a script. Start here
    loss.py            counting a group's loss once, in the gradient and in reports
    plain_backward.py  the same for a script that calls `loss.backward()` itself
    parallel_state.py  the `mpu` that `UlyssesSPAttentionHF` returns
    groups.py          the getters of `deepspeed.utils.groups`
"""
