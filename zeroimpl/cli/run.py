"""Run a script on several ranks, with torchrun's flags or DeepSpeed's."""

import argparse

from zeroimpl.launch.flags import add_flags

NAME = "run"
add_arguments = add_flags


def run(options: argparse.Namespace) -> int:
    from zeroimpl.launch import agent, plan, program, ssh
    from zeroimpl.launch.job import start_logging

    start_logging(options.log_level)
    match plan.plan(options):
        case plan.Here(job):
            return agent.run_here(job)
        case plan.OverSsh(jobs, connection):
            return ssh.SshSupervisor(jobs, connection).run()
        case plan.AsTask(job, task):
            program.run_as_task(job, task)
