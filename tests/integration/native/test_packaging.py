"""A wheel, an sdist and a git URL each install elsewhere and train, with no compiler at hand."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from native.gpu_code import find_tool, images
from paths import ROOT

SOURCES = ["csrc", "zeroimpl", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md"]
TRAIN = """
import sys, torch, zeroimpl
assert zeroimpl.__file__.startswith(sys.argv[1]), zeroimpl.__file__
model = torch.nn.Sequential(*(torch.nn.Linear(9, 9) for _ in range(3)))
config = {"zero_optimization": {"stage": 3}, "optimizer": {"type": "AdamW"}}
engine = zeroimpl.ZeroEngine(model, config)
losses = []
for _ in range(5):
    losses.append(engine.backward(engine(torch.ones(9)).square().sum()).item())
    engine.step()
assert losses[-1] < losses[0]
assert not {"deepspeed", "transformers", "mpi4py", "torch.utils.cpp_extension"} & set(sys.modules)
print("trained on", engine.world_size)
"""
SWAP = """
import logging
from zeroimpl.aio import SwapFile, aligned_buffer
logging.basicConfig(stream=sys.stdout)
with SwapFile(".", zeroimpl.config.Config().aio) as file:
    file.write(0, aligned_buffer(4096).fill_(7)).wait()
    file.read(0, back := aligned_buffer(4096)).wait()
assert (back == 7).all()
print("swapped on", file.backend)
"""
CUDA = """
try:
    import zeroimpl.kernels._cuda
except ImportError:
    print(zeroimpl.kernels.cuda_obstacle(0))
"""
SHADOWED = "import sys, zeroimpl; sys.path += sys.argv[1:]; zeroimpl.ZeroEngine"
INCOMPATIBLE_NVCC = """#!/bin/sh
case $1 in
--list-gpu-code) echo sm_90 ;;
--dryrun) ;;
*) echo 'host_config.h:1:2: error: #error -- unsupported GNU version! "100%s"'; exit 1 ;;
esac
"""


def run(*command, cwd, **environment):
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, "PATH": search, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "*.pyc")
            )
        else:
            shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Sources"]):
        run("git", *command, cwd=folder)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=folder, ZEROIMPL_CUDA_ARCHS="90")
    return folder


@pytest.mark.parametrize("form", ["*.whl", "*.tar.gz", "git"])
def test_install_and_train(form, checkout, tmp_path):
    source = f"git+{checkout.as_uri()}" if form == "git" else next(checkout.glob(f"dist/{form}"))
    site, options = tmp_path / "site", ["--no-deps", "--no-build-isolation", "--no-cache-dir"]
    # For speed. The wheel was built with the real flags, and with nvcc if there is one.
    building = {"CXXFLAGS": "-O0", "ZEROIMPL_CUDA_ARCHS": "none"}
    if form == "git":  # This one is built with no header for libaio, and an nvcc that fails.
        (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
        nvcc.write_text(INCOMPATIBLE_NVCC)
        nvcc.chmod(0o755)
        building |= {"CUDA_HOME": str(tmp_path), "ZEROIMPL_CUDA_ARCHS": ""}
        (tmp_path / "libaio.h").write_text("#error No such file\n")
        building["CXXFLAGS"] += f" -I{tmp_path}"
    install = [sys.executable, "-m", "pip", "install", *options, "--target", site, source]
    run(*install, cwd=tmp_path, **building)
    if form == "*.tar.gz":  # This one runs as if the library had been removed since.
        for module in site.glob("zeroimpl/aio/_libaio*.so"):
            module.write_bytes(module.read_bytes().replace(b"libaio.so", b"absent.so"))

    (script := tmp_path / "train.py").write_text(TRAIN + CUDA + SWAP)
    bare = {"cwd": tmp_path, "PATH": "", "PYTHONPATH": str(site)}
    output = run(sys.executable, script, site, **bare)
    assert output.startswith("trained on 1\n")
    if form == "git":
        assert 'unsupported GNU version! "100%s"' in output and "CUDA_HOME" in output
    elif form == "*.tar.gz":
        assert "ZEROIMPL_CUDA_ARCHS was `none`" in output
    elif find_tool("nvcc"):
        assert "lacks them" not in output
        assert set(images(*site.glob("zeroimpl/kernels/_cuda*.so"))) == {"sm_90", "compute_90"}
    else:
        assert "nvcc was not found" in output
    if form == "git" or not importlib.util.find_spec("zeroimpl.aio._libaio"):
        assert "built without libaio" in output and output.endswith("swapped on threads\n")
    elif form == "*.tar.gz":
        assert "libaio cannot be loaded" in output and output.endswith("swapped on threads\n")
    else:
        assert output.endswith("swapped on libaio\n")
    if form == "*.whl":
        assert run(site / "bin" / "zeroimpl", "--version", **bare).startswith("zeroimpl ")
        usage = run(site / "bin" / "zeroimpl", "as-deepspeed", "deepspeed", "--help", **bare)
        assert usage.startswith("usage: zeroimpl run")
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
        assert run(sys.executable, *launcher, script, site, **bare).count("trained on") == 2


def test_a_clone_that_shadows_the_install_says_so(checkout):
    with pytest.raises(AssertionError, match=r"no native modules .* `pip install -e \.`"):
        run(sys.executable, "-S", "-c", SHADOWED, sysconfig.get_path("purelib"), cwd=checkout)


def test_the_readmes_example_runs(tmp_path):
    example = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    (tmp_path / "train.py").write_text(example + "assert engine.global_steps > 0\n")
    run("torchrun", "--standalone", "--nproc-per-node", "2", "train.py", cwd=tmp_path)


def test_a_rank_may_exit_while_another_still_reads_the_last_update(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, zeroimpl\n"
        "model = torch.nn.Linear(4096, 4096)\n"
        "config = {'zero_optimization': {'stage': 2}}\n"
        "engine = zeroimpl.ZeroEngine(model, config, optimizer=torch.optim.SGD)\n"
        "engine.backward(engine(torch.ones(4096)).sum())\n"
        "engine.step()\n"
        "if engine.global_rank == 0:\n"
        "    print(len(model.state_dict()))\n"
        "del engine, model\n"
        "import gc; gc.collect()\n"
    )
    assert (
        run("torchrun", "--standalone", "--nproc-per-node", "2", "train.py", cwd=tmp_path) == "2\n"
    )
