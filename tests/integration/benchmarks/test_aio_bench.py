"""The benchmark against fio runs, and leaves nothing behind."""

import os
import shutil

import pytest
from native.emulation import require
from swapping import linux_only

from benchmarks.io import aio
from zeroimpl.config.offload import Aio

pytestmark = linux_only


@pytest.fixture(autouse=True)
def fio():
    require(shutil.which("fio"), "fio")


def test_the_comparison(tmp_path, capsys):
    aio.main([str(tmp_path), "--size", "8M", "--request-size", "3M", "--rounds", "1"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[0] for row in rows] == ["read", "write"]
    assert all(float(figure) >= 0 for row in rows for figure in row[1:4])
    assert not os.listdir(tmp_path)


def test_the_time_for_a_steps_traffic(tmp_path):
    settings = Aio(single_submit=True, overlap_events=False)
    with aio.written_file(str(tmp_path), 5_000_000, 2, settings) as on_file:
        assert on_file.seconds("read", 5_000_000) > on_file.seconds("write", 0) == 0
    assert not os.listdir(tmp_path)
