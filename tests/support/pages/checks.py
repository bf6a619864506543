"""Checks of commands that CI cannot run: `python -m pages.checks CHECK COMMAND...`."""

import argparse
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[3]


def parser(*words):
    """Start a Python program in the clone, and end it once its parser has taken the arguments."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_exit(*arguments):
        parse(*arguments)
        os._exit(0)

    os.chdir(ROOT)
    sys.argv = list(words[2:] if words[1] == "-m" else words[1:])
    start = runpy.run_module if words[1] == "-m" else runpy.run_path
    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_exit):
        start(sys.argv[0], run_name="__main__")
    sys.exit("It parsed no arguments.")


def plan(program, *words):
    """Plan a launch, and give each host's flags to torchrun's parser. No host is looked up."""
    from zeroimpl import cli
    from zeroimpl.launch import agent, ssh
    from zeroimpl.launch.plan import OverSsh, plan
    from zeroimpl.launch.program import command_head

    with mock.patch.object(ssh.Ssh, "address_of", lambda self, host: host.rpartition("@")[2]):
        planned = plan(cli._parser().parse_args(words))
    for job in planned.jobs.values() if isinstance(planned, OverSsh) else [planned.job]:
        command_head(job)
        agent._parse(job.torchrun)


def make(program, *words):
    """Run `make -n`, and check that the Makefile uses each variable that the command sets."""
    for name in (word.partition("=")[0] for word in words if "=" in word):
        assert f"$({name})" in (ROOT / "Makefile").read_text(), f"The Makefile has no {name}."
    subprocess.run([program, "-n", *words], cwd=ROOT, check=True)


def collect(program, *words):
    """Have pytest find the tests."""
    subprocess.run([sys.executable, "-m", program, "--co", "-q", *words], cwd=ROOT, check=True)


def pip(program, *words):
    """pip refuses an unknown option before it comes to --help."""
    subprocess.run([sys.executable, "-m", program, *words, "--help"], check=True)


def apt(*words):
    """Check that the packages are among those that CI installs."""
    installed = re.search(r"packages=\((.*?)\)", (ROOT / ".ci/run").read_text(), re.DOTALL)
    packages = words[words.index("install") + 1 :]
    assert packages and set(packages) <= set(installed[1].split()), ".ci/run does not install it."


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
