"""`zeroimpl doctor`, on this install and on installs that are broken on purpose."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from launching import ROOT, is_gone, srun, until
from private_host import PYTHON, private_host

from zeroimpl import kernels
from zeroimpl.aio import backend
from zeroimpl.cli import main
from zeroimpl.compat.alias import SITE
from zeroimpl.tools.doctor import host, isolation, probes
from zeroimpl.tools.doctor.finding import Verdict

BREAK_NATIVE = """
import os, sys
class Breaker:
    def find_spec(self, name, *rest):
        if name == "zeroimpl.kernels._native":
            raise ImportError("undefined symbol: x")
        if name == "zeroimpl.aio._native":
            os.kill(os.getpid(), 9)
sys.meta_path.insert(0, Breaker())
"""
NOTE_LISTENERS = """
import os
if "RANK" in os.environ:
    import psutil, torch.distributed as dist
    def note(destroy=dist.destroy_process_group):
        found = [one.laddr.ip for one in psutil.net_connections() if one.status == "LISTEN"]
        with open("listening", "a") as file:
            print(*found, file=file)
        destroy()
    dist.destroy_process_group = note
"""


def verdicts(output):
    rows = re.findall(r"^(ok|warning|FAILED|skipped) +(.{14})", output, re.MULTILINE)
    return {subject.strip(): verdict for verdict, subject in rows}


@pytest.fixture
def overlay(tmp_path, monkeypatch):
    """A folder whose modules hide the installed ones from child processes."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return tmp_path


def test_a_sound_install_passes_even_inside_a_job(overlay, monkeypatch, capsys):
    for name, value in {"RANK": "3", "WORLD_SIZE": "8", "PET_NNODES": "4", **srun()}.items():
        monkeypatch.setenv(name, value)
    status = main(["doctor", "--nvme-path", str(overlay), "--timeout", "600"])
    output = capsys.readouterr().out
    assert status == 0, output
    assert set(probes.PROBES) | {"vector path", "self-test"} <= set(verdicts(output))
    assert torch.__version__ in output and kernels.vector_path() in output
    assert "2 ranks on cpu over gloo match plain PyTorch" in output


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ("raise ImportError('libcudart.so is missing')", "ImportError: libcudart.so is missing"),
        ("import os; print('last words'); os.kill(os.getpid(), 9)", "it crashed: Killed"),
    ],
)
@pytest.mark.parametrize("module", [["zeroimpl", "doctor"], ["deepspeed.env_report"]])
def test_it_reports_without_torch_or_pydantic(source, detail, module, overlay):
    (overlay / "torch.py").write_text(source)
    (overlay / "pydantic.py").write_text("raise ImportError")
    os.environ["PYTHONPATH"] += os.pathsep + SITE
    command = [sys.executable, "-m", *module]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (1, "")
    found = verdicts(result.stdout)
    assert (found["python"], found["torch"], found["self-test"]) == ("ok", "FAILED", "skipped")
    assert detail in result.stdout and "Remedy: Reinstall torch" in result.stdout


def test_env_report_takes_the_doctors_flags(overlay):
    os.environ["PYTHONPATH"] += os.pathsep + SITE
    command = [sys.executable, "-m", "deepspeed.env_report", "--nvme-path", overlay / "absent"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 2 and "absent' does not exist" in result.stderr


def test_it_goes_on_after_native_code_has_failed_or_crashed(overlay, monkeypatch):
    (overlay / "sitecustomize.py").write_text(BREAK_NATIVE)
    some = {name: probes.PROBES[name] for name in ("CPU kernels", "libaio", "requirements")}
    monkeypatch.setattr(isolation, "PROBES", some)
    failed, crashed, after = isolation.probe(None, timeout=600)
    assert failed[:3] == ("CPU kernels", Verdict.FAILED, "ImportError: undefined symbol: x")
    assert crashed[:3] == ("libaio", Verdict.FAILED, "it crashed: Killed")
    assert "Reinstall zeroimpl" in failed.remedy and after[:2] == ("requirements", Verdict.OK)


def test_a_self_test_that_hangs_is_ended(overlay, monkeypatch):
    (overlay / "sitecustomize.py").write_text("import time; time.sleep(600)")
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1]
    )
    finding = isolation.run_self_test(timeout=0.2, on_gpus=False)
    assert finding[:3] == ("self-test", Verdict.FAILED, "it did not finish in 0.2 s")
    assert "GLOO_SOCKET_IFNAME" in finding.remedy and "--timeout" in finding.remedy
    until(lambda: is_gone(started[0].pid))


@pytest.mark.slow
def test_the_two_ranks_listen_on_the_loopback_only(tmp_path):
    """Even where the user's variables and the host's name point to a real interface."""
    (tmp_path / "sitecustomize.py").write_text(NOTE_LISTENERS)
    check = (
        "from zeroimpl.tools.doctor.isolation import run_self_test as run; print(run(600, False))"
    )
    with private_host(tmp_path) as machine:
        variables = f"GLOO_SOCKET_IFNAME=eth0 PYTHONPATH={tmp_path}:$PYTHONPATH"
        assert "2 ranks on cpu" in machine.run(f"{variables} {PYTHON} -c '{check}'")
    assert set((tmp_path / "listening").read_text().split()) == {"127.0.0.1"}


def test_a_kernel_that_is_wrong_or_slow(monkeypatch):
    monkeypatch.setattr(kernels, "fused_step", lambda *arguments: None)
    with kernels.force_vector_path("scalar"):
        wrong, slow = probes._cpu_kernels("")
    assert (wrong.verdict, slow.verdict) == (Verdict.FAILED, Verdict.WARNING)


def test_a_missing_libaio_has_its_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "zeroimpl.aio._libaio", None)
    monkeypatch.setattr(backend, "warn_once", backend.logger.warning)
    (finding,) = probes._libaio("")
    assert "built without libaio" in finding.detail and "libaio-dev" in finding.remedy


def test_requirements_that_are_not_met(monkeypatch):
    wanted = ["numpy", "torch<2", "not-installed", "absent; extra == 'dev'"]
    monkeypatch.setattr(probes.metadata, "requires", lambda name: wanted)
    remedies = [finding.remedy for finding in probes._requirements("")]
    assert remedies == ["", "Run `pip install 'torch<2'`.", "Run `pip install 'not-installed'`."]


@pytest.mark.parametrize(("built_for", "remedy"), [(None, "CUDA build"), ("13.0", "--gpus all")])
def test_a_driver_whose_gpu_torch_does_not_see(built_for, remedy, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert remedy in probes._without_gpu(built_for).remedy


def test_a_gpu_that_cannot_run_the_kernels(monkeypatch):
    card = SimpleNamespace(name="Card", major=9, minor=0, total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setitem(sys.modules, "zeroimpl.kernels._cuda", None)
    monkeypatch.delattr(kernels, "_cuda", raising=False)
    _, gpu, fallback = probes._cuda("")
    assert gpu.detail == "Card, sm_90, 80 GiB"
    assert fallback.verdict is Verdict.WARNING and "CUDA_HOME" in fallback.remedy


def test_a_container_with_small_limits(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**26))
    monkeypatch.setattr(host.resource, "getrlimit", lambda kind: (256, 256))
    shared_memory, open_files = host.limits()
    assert "--shm-size" in shared_memory.remedy and "ulimit -Hn" in open_files.remedy


@pytest.mark.parametrize(
    ("soft_and_hard", "ranks", "verdict"),
    [
        ((1024, 1024), None, "warning"),
        ((1024, 524288), None, "ok"),
        ((1024, 1024), 8, "ok"),
        ((8192, 8192), 4096, "warning"),
    ],
)
def test_the_hard_limit_on_open_files_must_suit_the_job(soft_and_hard, ranks, verdict, monkeypatch):
    monkeypatch.setattr(host.resource, "getrlimit", lambda kind: soft_and_hard)
    findings = host.limits(ranks) if ranks else host.examine()
    assert [found.verdict for found in findings if found.subject == "open files"] == [verdict]


@pytest.mark.parametrize(("scope", "words"), [("0", "read each other's"), ("1", "use sockets")])
def test_it_says_what_ptrace_scope_means_for_cpu_ranks(scope, words, tmp_path, monkeypatch):
    (file := tmp_path / "ptrace_scope").write_text(f"{scope}\n")
    monkeypatch.setattr(host, "_YAMA", str(file))
    (finding,) = (found for found in host.examine() if found.subject == "ptrace_scope")
    assert finding.verdict is Verdict.OK and words in finding.detail
