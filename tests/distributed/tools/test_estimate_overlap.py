"""The memory that an overlapped update takes: predicted, and measured on a real rank."""

import json
from unittest import mock
from weakref import WeakSet

import pytest
import torch
from estimating import estimator_for, write_model
from overlapping import let_the_worker_finish
from ranks import on_ranks
from torch import nn

from zeroimpl import ZeroEngine, forecast
from zeroimpl.aio import Request
from zeroimpl.tools.estimate.advice import advise
from zeroimpl.tools.estimate.job import Setting
from zeroimpl.tools.estimate.output import as_text


@pytest.mark.parametrize(("stage", "clipping"), [(2, 0), (3, 1e-6)])
@on_ranks(1)
def test_staging_stays_within_the_forecast_and_a_slow_disk_comes_close(stage, clipping, tmp_path):
    disk = {"device": "nvme", "nvme_path": str(tmp_path), "buffer_count": 1}
    zero = {"stage": stage, "offload_optimizer": disk, "sub_group_size": 2**17}
    zero |= {"offload_param": disk | {"max_in_cpu": 0}} if stage == 3 else {}
    settings = {"zero_optimization": zero, "gradient_clipping": clipping, "bf16": {"enabled": True}}
    settings["optimizer"] = {"type": "AdamW"}
    model = nn.Sequential(*(nn.Linear(611, 611) for _ in range(6)))
    expected = forecast(model, settings)
    awaited, done, join = WeakSet(), Request.done, Request._join
    with (
        mock.patch.object(Request, "done", lambda request: request in awaited and done(request)),
        mock.patch.object(Request, "_join", lambda request: (awaited.add(request), join(request))),
    ):
        engine = ZeroEngine(model, settings)
        for _ in range(3):
            engine.backward(engine(torch.randn(2, 611).bfloat16()).square().mean())
            engine.step()
        let_the_worker_finish(engine)
        memory = engine.memory()
        engine.destroy()
    assert 0.5 * expected.peak_staging <= memory.peak_staging <= expected.peak_staging
    assert memory.spare == (0 if clipping else expected.spare) and expected.spare


def test_spares_count_in_memory_and_take_only_the_disk_that_is_free(tmp_path):
    path, host, disk = write_model(tmp_path, "llama"), Setting(2, "host"), Setting(2, "disk")

    def estimator(*flags, **overlap):
        config = json.dumps({"bf16": {"enabled": True}, "zeroimpl": {"overlap": overlap}})
        return estimator_for(path, "--gpus", 2, "--config", config, *flags)

    plain, roomy, serial = estimator(), estimator(spare_bytes=2**30), estimator(update=False)
    without, with_spares = plain.row(host), roomy.row(host)
    # 16-bit weights have a spare and gradients none, and the host holds only the gradients.
    assert without.spare == 0 and with_spares.spare == with_spares.state.host
    assert with_spares.needs.host - without.needs.host >= 2 * with_spares.spare

    row = plain.row(disk)
    assert row.spare == with_spares.spare and serial.row(disk).spare == 0
    assert row.needs.disk == serial.row(disk).needs.disk == 2 * row.state.disk
    tight = estimator("--disk-space", f"{(row.needs.disk + 3 * row.spare) / 1e6}MB")
    assert 0 < tight.row(disk).spare <= 3 * row.spare / 4
    assert "spare a node" in as_text(plain, advise(plain))
