"""Slurm's real daemons on a private host, and a terminal to type into."""

import os
import pty
import select
import shutil
import time

from private_host import DEADLINE, NAME, needs

_CONFIG = f"""
ClusterName=test
SlurmctldHost={NAME}
SlurmUser=root
AuthInfo=socket=HERE/munge.socket
StateSaveLocation=HERE/state
SlurmdSpoolDir=HERE/spool
SlurmctldPidFile=HERE/slurmctld.pid
SlurmdPidFile=HERE/slurmd.pid
SlurmctldLogFile=HERE/slurmctld.log
SlurmdLogFile=HERE/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
NodeName={NAME} CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""
_START = """
set -e
mkdir state spool
mungekey --create --keyfile munge.key
munged --force --key-file $PWD/munge.key --socket $PWD/munge.socket --pid-file $PWD/munge.pid \\
    --log-file $PWD/munge.log --seed-file $PWD/munge.seed
slurmctld
slurmd
for _ in $(seq 300); do [ "$(sinfo --noheader --format %t)" = idle ] && exit; sleep 0.2; done
tail *.log
exit 1
"""


def start_slurm(host):
    for program in ("slurmctld", "slurmd", "srun", "munged"):
        if not shutil.which(program, path=host.variables["PATH"]):
            needs("the packages slurmctld, slurmd and slurm-client")
    config = host.folder / "slurm.conf"
    config.write_text(_CONFIG.replace("HERE", str(host.folder)))
    host.variables |= {"SLURM_CONF": str(config), "SHELL": "/bin/bash", "HOME": str(host.folder)}
    host.run(_START)


def type_into(host, command, line, folder):
    """Run a command on a terminal, type a line at the shell that it opens, and log out.

    Return the command's status and all that the terminal has shown.
    """
    (host.folder / ".bashrc").write_text("PS1='prompt> '")
    ours, theirs = pty.openpty()
    process = host.start(f"setsid --ctty --wait {command}", folder, **_all_streams(theirs))
    os.close(theirs)
    shown, deadline = b"", time.monotonic() + DEADLINE
    with open(ours, "r+b", buffering=0) as terminal:
        while select.select([terminal], [], [], max(0, deadline - time.monotonic()))[0]:
            try:
                shown += terminal.read(4096)
            except OSError:  # The other end has closed.
                return process.wait(DEADLINE), shown.decode()
            if line and b"prompt> " in shown:
                terminal.write(f"{line}; exit\n".encode())
                line = None
    raise TimeoutError(shown.decode())


def _all_streams(file):
    return dict.fromkeys(("stdin", "stdout", "stderr"), file)
