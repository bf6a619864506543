"""A student can follow a gather and a reduction from the hook to the collective."""

import inspect
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from models import LanguageModel, language_loss
from oracle import adamw, config
from ranks import on_ranks

import zeroimpl
from zeroimpl.distributed.cpu.direct import DirectCollectives

PACKAGE = str(Path(zeroimpl.__file__).parent)


@pytest.mark.parametrize(
    ("collective", "hook", "most_calls", "most_files"),
    [
        ("all_gather", "around_forward", 8, 5),
        ("all_gather", "unpack", 9, 5),
        ("reduce_scatter", "post_accumulate_grad", 7, 4),
    ],
)
@on_ranks(2)
def test_few_calls_lie_between_a_hook_and_its_collective(collective, hook, most_calls, most_files):
    real, paths = getattr(DirectCollectives, collective), []

    def spy(*arguments):
        frames = [frame for frame in inspect.stack(0) if frame.filename.startswith(PACKAGE)]
        if hook in (names := [frame.function for frame in frames]):
            paths.append([(f.filename, f.function) for f in frames[: names.index(hook) + 1]])
        return real(*arguments)

    with mock.patch.object(DirectCollectives, collective, spy):
        engine = zeroimpl.ZeroEngine(LanguageModel(), config(3, "bf16"), optimizer=adamw)
        for step in range(3):
            paths.clear()  # the first step learns the order
            engine.backward(language_loss(engine, dist.get_rank(), step))
            engine.step()
    longest = max(paths, key=len)
    assert len(longest) <= most_calls, longest
    assert len({file for file, _ in longest}) <= most_files, longest
