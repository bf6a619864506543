"""A fork copies none of the memory that the driver has pinned, and the card keeps its pages."""

import os

import psutil
import torch
from forking import in_child
from layouts import config, needs_a_card, on_gpus, train
from models import square_loss, stack
from oracle import Twins, adamw

from zeroimpl.device.choice import device_for_this_rank
from zeroimpl.device.host import Host

PINNED = 2**28


def anonymous_bytes_of_a_child():
    """What a fresh fork has resident, apart from files. It includes what it shares with us."""
    ours, theirs = os.pipe()

    def report():
        memory = psutil.Process().memory_info()
        os.write(theirs, str(memory.rss - memory.shared).encode())

    in_child(report)
    os.close(theirs)
    with os.fdopen(ours) as pipe:
        return int(pipe.read())


@needs_a_card
@on_gpus(max_ranks=1)
def test_a_child_has_no_copy_and_the_card_sees_later_writes():
    device = device_for_this_rank()
    target = device.zeros(PINNED, torch.uint8)
    Host(device, pinned=True).zeros(1, torch.uint8)  # whatever the driver sets up at first
    before = anonymous_bytes_of_a_child()
    source = Host(device, pinned=True).zeros(PINNED, torch.uint8).fill_(1)
    assert source.is_pinned()
    assert anonymous_bytes_of_a_child() - before < PINNED / 4
    source.fill_(2)
    device.join(device.start_copy(target, source, device.inbound))
    assert target.min().item() == 2


@on_gpus()
def test_offloaded_training_with_a_fork_in_between():
    twins = Twins(stack(2), config(3, "bf16", "host"), adamw)
    for _ in range(2):
        in_child(os.getpid)
        train(twins, square_loss)
