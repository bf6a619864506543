"""Transformers' mixtures go in by pieces, and come out whole for `from_pretrained`."""

import pytest
from aliased import job
from paths import SUPPORT

SCRIPT = SUPPORT / "clients" / "with_pretrained_experts.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "way", "stage"),
    [
        ("mixtral", "from_pretrained", 1),
        ("mixtral", "stage 3 config", 3),
        ("mixtral", "load_safetensors", 0),
        ("deepseek_v3", "stage 3 config", 3),
        ("deepseek_v3", "from_config", 2),
        ("qwen2_moe", "stacked files", 3),
        ("qwen2_moe", "load_safetensors", 2),
    ],
)
def test_a_mixture_is_loaded_trained_and_exported(kind, way, stage):
    """The script compares with the plain model, and counts the bytes that each rank reads."""
    assert [rank["history"] for rank in job(SCRIPT, kind, way, stage)] == [[way]] * 2


@pytest.mark.slow
def test_no_rank_holds_a_layers_experts_while_transformers_builds_or_loads_them():
    """They take 36 MiB, and a rank's share is a quarter. The script also compares the values."""
    for rank in job(SUPPORT / "clients" / "with_large_experts.py", 768, 2**17, ranks=4):
        assert max(rank["history"].values()) < 0.6, rank["history"]
