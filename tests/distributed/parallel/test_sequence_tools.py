"""`forecast`, traces, reports and logs of a job with sequence groups."""

import pytest
import torch
from clusters import traffic
from ranks import on_ranks, run
from report_traces import changes_of, report, run_of
from tiers import slow

from zeroimpl import ZeroEngine, forecast
from zeroimpl.tools.report import remedies

ADAM = {"optimizer": {"type": "AdamW"}}


def train(engine, shape):
    ids = torch.ones(shape, dtype=torch.long)
    for _ in range(engine.gradient_accumulation_steps()):
        engine.backward(engine(ids, labels=ids, use_cache=False).loss)
        engine.step()


@pytest.mark.parametrize(
    ("ranks", "ways", "family", "stage", "precision", "tiled"),
    [
        (2, 2, "llama", 3, "bf16", False),
        slow(2, 2, "gpt2", 1, "fp32", True),
        slow(4, 4, "mistral", 3, "fp32", True),
        slow(4, 2, "llama", 2, "fp32", False),
    ],
)
@on_ranks()
def test_a_forecast_equals_the_counters(ranks, ways, family, stage, precision, tiled):
    """Neither the tokens nor the heads divide evenly."""
    from long_context import causal_lm, config

    model, own = causal_lm(family), {"ranks_per_node": 2, "tiling": {"enabled": tiled}}
    sizes = {"train_batch_size": 6 * ranks // ways, "train_micro_batch_size_per_gpu": 3}
    settings = config(stage, ways, precision, **ADAM, **sizes) | {"zeroimpl": own}
    predicted = forecast(model, settings, batch_shape=(3, 11))
    assert forecast(model, settings).model_bytes == 0
    with pytest.raises(ValueError, match=r"batch_shape must be \(sequences, tokens\)"):
        forecast(model, settings, batch_shape=11)
    train(engine := ZeroEngine(model, settings), (3, 11))
    counted = traffic(engine, lambda: train(engine, (3, 11)))
    for key in ("weights", "gradients", "optimizer"):
        assert getattr(predicted, key) == getattr(engine.memory(), key), key
    for key in ("gather_bytes", "reduce_bytes", "model_bytes", "internode_bytes"):
        assert getattr(predicted, key) == counted[key], key


def record(path):
    import contextlib
    import io

    from long_context import causal_lm, config

    settings = config(2, **ADAM, comms_logger={"enabled": True})
    with contextlib.redirect_stdout(printed := io.StringIO()):
        train(engine := ZeroEngine(causal_lm(), settings), (1, 10))
        with engine.trace(path):
            counted = traffic(engine, lambda: train(engine, (1, 10)))
        engine.destroy()
    return counted["model_bytes"], printed.getvalue()


@pytest.mark.slow
def test_a_report_pairs_the_all_to_alls_within_each_group(tmp_path):
    (sent, log), *_ = run(4, record, path=(path := tmp_path / "trace.json"))
    (row,) = (line.split() for line in log.splitlines() if "model's all_to_all" in line)
    assert int(row[3]) == 2 * (2 * 4 + 2) and "model's roll_call" in log

    found = run_of(tmp_path, path)
    assert found.trace.sequence.groups == [[0, 1], [2, 3]] and found.moved("model") == sent
    stalls = [i.stall for part in found.rank_steps for i in part.intervals if i.stall]
    blamed = [s for s in stalls if s.activity in ("model", "roll_call") and s.last_rank is not None]
    assert blamed and all(stall.last_rank == stall.rank ^ 1 for stall in blamed)
    assert remedies.in_sequence_groups(found, "model") == pytest.approx(found.spent("model"))
    assert changes_of(remedies.for_model(found)) == {"sequence_parallel_size": 1}
    assert "sequence groups of 2" in report(tmp_path, path).read_text()
