"""What OpenRLHF, ms-swift, LLaMA-Factory and axolotl do to an engine works under the alias."""

import pytest
from aliased import job
from paths import SUPPORT

SCRIPT = SUPPORT / "clients" / "with_their_calls.py"
STAGES = {
    "openrlhf_sleeps": (2, 3),
    "openrlhf_saves": (2, 3),
    "peft_saves_prompts": (3,),
    "openrlhf_averages": (2, 3),
    "swift_offloads": (2, 3),
    "swift_patches": (3,),
    "llama_factory_swaps_heads": (2, 3),
    "llama_factory_adds_tokens": (3,),
    "axolotl_tiles_and_saves": (2, 3),
}


@pytest.mark.parametrize(("calls", "stage"), [(k, s) for k in STAGES for s in STAGES[k]])
def test_the_calls_of_a_client(calls, stage):
    """The script compares with plain PyTorch as it goes."""
    assert [rank["history"] for rank in job(SCRIPT, calls, stage)] == [[calls]] * 2
