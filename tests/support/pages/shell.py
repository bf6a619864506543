"""Running `sh` and `console` blocks in bash."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from launching import OF_A_JOB

from pages.exemptions import EXEMPT, exemption
from pages.markdown import ROOT

TIMEOUT = 300
_STRICT = "set -eu -o pipefail; trap 'echo \"command $command failed\" >&2' ERR"


class Shell:
    """Runs blocks. It owns the server of warm.py, whose commands it keeps in `commands_folder`."""

    def __init__(self, commands_folder):
        self._variables = {k: v for k, v in os.environ.items() if not k.startswith(OF_A_JOB)} | {
            "PATH": os.pathsep.join(
                [commands_folder, str(Path(sys.executable).parent), os.environ["PATH"]]
            ),
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/support")]),
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
        }
        self._commands_folder, self._server = commands_folder, None

    def run(self, block, folder):
        """Return what the block printed."""
        script = [_STRICT]
        for offset, command in commands(block):
            key = exemption(command)
            script += [f"command={offset}", EXEMPT[key].instead(command) if key else command]
        status, output = self._bash("\n".join(script), folder)
        if status:
            offsets = re.findall(r"command (\d+) failed", output)
            ending = f"ended with status {status}:\n{output}"
            raise block.error(f"the command {ending}", int(offsets[-1]) if offsets else 0)
        return output

    def close(self):
        if self._server:
            self._server.communicate()

    def _bash(self, script, folder):
        self._server = self._server or self._serve()
        with tempfile.TemporaryFile("w+") as output:
            process = subprocess.Popen(
                ["bash", "-c", script],
                cwd=folder,
                env=self._variables | {"HOME": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                process.wait(TIMEOUT)
            except subprocess.TimeoutExpired:
                print(f"It took more than {TIMEOUT} s.", file=output)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            return process.wait(), output.read()

    def _serve(self):
        words = [
            sys.executable,
            Path(__file__).with_name("warm.py"),
            "serve",
            self._commands_folder,
        ]
        pipe = subprocess.PIPE
        server = subprocess.Popen(words, env=self._variables, stdin=pipe, stdout=pipe)
        assert server.stdout.readline() == b"ready\n"
        return server


def commands(block):
    """Each whole command, and how many lines below the fence it begins."""
    lines, first = [], 0
    for offset, line in enumerate(block.text.splitlines(), 1):
        if not lines:
            if block.language == "console" and not line.startswith("$ "):
                continue
            first, line = offset, line.removeprefix("$ ") if block.language == "console" else line
        lines.append(line)
        if not line.endswith("\\") and not _syntax_error("\n".join(lines)):
            yield first, "\n".join(lines)
            lines = []
    if lines:
        raise block.error("this is no whole command. " + _syntax_error("\n".join(lines)), first)


def _syntax_error(text):
    return subprocess.run(["bash", "-n"], input=text, capture_output=True, text=True).stderr
