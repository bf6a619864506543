"""Training under torch's own profiler, which may stop while transfers are in flight."""

import pytest
from models import square_loss, stack
from oracle import Twins, config
from ranks import on_ranks
from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile


@pytest.mark.parametrize(
    ("stage", "collectives", "all_threads"),
    [(s, kind, (s + n) % 2 == 0) for s in range(4) for n, kind in enumerate(["auto", "stock"])],
)
@on_ranks(2)
def test_the_profiler_may_stop_after_any_call(stage, collectives, all_threads):
    """A record of gloo's that ends late corrupts the heap, but need not crash. So none is made."""
    twins = Twins(stack(), config(stage, own={"collectives": collectives}))
    engine, names = twins.train(square_loss).engine, set()

    def profiled(call, *args):
        options = _ExperimentalConfig(profile_all_threads=all_threads)
        with profile(activities=[ProfilerActivity.CPU], experimental_config=options) as trace:
            result = call(*args)
        names.update(event.name for event in trace.events())
        return result

    loss = profiled(square_loss, engine, twins.rank, twins.micro_step)
    profiled(engine.backward, loss)
    profiled(engine.step)
    twins.plain_backward(square_loss)
    twins.plain.step()
    twins.train(square_loss, steps=1)
    assert {"zeroimpl:wait vote all ranks", "aten::mm"} <= names
    assert not [name for name in names if name.startswith("gloo:")]
