"""A script under the launcher finds its GPU, makes its own NCCL group, and exits in good order."""

import pytest
import torch
from jobs import by_hand, under_the_launcher
from layouts import ON_A_CARD, needs_a_card


def test_a_clean_exit(world, tmp_path, seconds):
    status, output = under_the_launcher(world, "returns", tmp_path, seconds)
    assert status == 0 and "Traceback" not in output, output
    assert output.count("trained on") == world.size, output
    for index in range(min(world.size, torch.cuda.device_count()) if ON_A_CARD else 0):
        assert f"trained on cuda:{index} over {world.backend}" in output, output


def test_an_error_on_all_ranks(world, tmp_path, seconds):
    for status, output in by_hand(world, "raises", tmp_path, seconds):
        assert status == 1 and "KeyError" in output, output


@needs_a_card
def test_ranks_that_share_a_gpu_unprepared_all_hear_why(world, tmp_path, seconds, monkeypatch):
    if world.size <= torch.cuda.device_count():
        pytest.skip("each rank has a GPU")
    monkeypatch.delenv("NCCL_MULTI_RANK_GPU_ENABLE", raising=False)
    for status, output in by_hand(world._replace(backend="nccl"), "is refused", tmp_path, seconds):
        assert status == 1 and "gloo" in output and "lost its peers" not in output, output
