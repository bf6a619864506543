"""When one rank goes, the others say so and exit by themselves, long before the timeout."""

import re
import signal

import pytest
from jobs import by_hand


@pytest.mark.takes_long  # A rank whose GPU is stuck gives it half a minute.
@pytest.mark.parametrize(
    "ending", ["one exits", "one is killed", "one is killed while its peers wait for their GPUs"]
)
def test_a_lost_peer(ending, world, tmp_path, seconds):
    if world.size == 1:
        pytest.skip("it has no peer")
    *survivors, (status, output) = by_hand(world, ending, tmp_path, seconds)
    assert "trained on" in output, output
    assert status == (1 if ending == "one exits" else -signal.SIGKILL), output
    for status, output in survivors:
        assert status == 1, output
        assert re.search(rf"(?i)\brank {world.size - 1}\b", output), output
        # A rank that is killed leaves collectives in flight, and a survivor may block on those.
        assert "PeerError" in output or ("killed" in ending and "stuck" in output), output
