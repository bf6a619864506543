"""The `zeroimpl` command, and the search behind `tune-nvme`."""

import json
import os
import random
import runpy
import sys
from types import SimpleNamespace

import pytest

import zeroimpl
from zeroimpl.aio import SwapFile, tuning
from zeroimpl.aio.bandwidth import SMALLEST_FILE, BandwidthMeter, Speed, bytes_in_flight
from zeroimpl.cli import main
from zeroimpl.cli.arguments import byte_count
from zeroimpl.config import load_config
from zeroimpl.config.offload import Aio


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--version"], f"zeroimpl {zeroimpl.__version__}\n"),
        (["--help"], "tune-nvme"),
        (["tune-nvme", "--help"], "--seconds"),
    ],
)
def test_version_and_help(arguments, text, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["zeroimpl", *arguments])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("zeroimpl", run_name="__main__")
    assert text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: COMMAND"),
        (["tune-nvme", "typo"], "'typo' does not exist"),
        (["tune-nvme", "file"], "'file' is not a directory"),
        (["tune-nvme", ".", "--size", "big"], "not a size such as"),
        (["tune-nvme", ".", "--size", "1K"], "at least 16M"),
        (["tune-nvme", ".", "--seconds", "nan"], "not a positive number"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=r"^2$"):
        main(arguments)
    assert message in capsys.readouterr().err
    assert os.listdir() == ["file"]


def test_sizes():
    sizes = [byte_count(text) for text in ("4096", "64k", "512MB", "1.5GiB")]
    assert sizes == [4096, 2**16, 2**29, 3 * 2**29]


def test_a_disk_that_is_too_small(tmp_path, capsys):
    assert main(["tune-nvme", str(tmp_path), "--size", "1000000T"]) == 1
    out, err = capsys.readouterr()
    assert out == "" and f"needs {10**6 * 2**40:,} bytes" in err


def test_tune_nvme_prints_a_block_that_the_config_takes(tmp_path, capsys):
    assert main(["tune-nvme", str(tmp_path), "--size", "16M", "--seconds", "0.5", "--all"]) == 0
    out, err = capsys.readouterr()
    block = json.loads(out)
    offload = {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}}
    aio = load_config({**block, "zero_optimization": offload}).aio
    assert aio.model_dump(exclude={"use_gds"}) == block["aio"]

    starred = next(line for line in err.splitlines() if line.startswith("*")).split()[1:4]
    chosen = [aio.block_size // 1024, aio.queue_depth, aio.intra_op_parallelism]
    assert list(map(int, starred)) == chosen
    assert "100%|" in err and "The sweep" in err
    assert not os.listdir(tmp_path)


def test_the_meter_uses_its_settings_and_only_what_it_had_time_to_write(tmp_path):
    with SwapFile(tmp_path, Aio()) as file:
        meter = BandwidthMeter(file, 2 * SMALLEST_FILE)
        meter.fill(seconds=0)
        assert meter.size == SMALLEST_FILE
        assert min(meter.measure(Aio(block_size=2**18, queue_depth=3), seconds=0)) > 0
        assert file.counters()[0].deepest == 3


class ModelDisk:
    """A meter for an imaginary disk, with a clock of its own and 1% of noise."""

    size = 2**30

    def __init__(self, speed_of):
        self.speed_of, self.now, self.random = speed_of, 0.0, random.Random(0)

    def fill(self, seconds):
        speed = self.speed_of(Aio())
        self.now += min(seconds, self.size / speed)
        return speed

    def measure(self, settings, seconds):
        speed = self.speed_of(settings) * self.random.uniform(0.99, 1.01)
        self.now += seconds + 0.05 + 2 * bytes_in_flight(settings) / speed
        return Speed(speed, speed)


def tuned(speed_of, monkeypatch):
    disk = ModelDisk(speed_of)
    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=lambda: disk.now))
    outcome = tuning.tune(disk, 60, lambda spent, settings: None)
    assert 55 < disk.now < 65
    return outcome.chosen


def test_the_search_takes_the_cheapest_setting_that_fills_the_disk(monkeypatch):
    chosen = tuned(lambda aio: 3e9 * min(1, bytes_in_flight(aio) / 2**24), monkeypatch)
    assert chosen == Aio(block_size=2**17, queue_depth=128)


def test_the_search_pays_for_threads_and_single_submission_where_they_help(monkeypatch):
    def speed_of(aio):
        return 1e9 * min(aio.intra_op_parallelism, 4) * (1.3 if aio.single_submit else 1)

    chosen = tuned(speed_of, monkeypatch)
    assert chosen.single_submit and chosen.overlap_events and chosen.intra_op_parallelism == 4


def test_the_search_keeps_its_time_on_a_slow_disk(monkeypatch):
    assert tuned(lambda aio: 2e7, monkeypatch) == Aio(block_size=2**17, queue_depth=2)
