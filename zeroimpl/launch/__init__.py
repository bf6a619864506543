"""`zeroimpl run`: a launcher built on torchrun's agent, which also takes DeepSpeed's flags.

    zeroimpl run        `flags` parses the command line, and `plan` makes one `Job` for each host
      |  ssh            `ssh` sends each host its `Job`, and `remote` receives it
      v
    agent               torchrun's agent starts and restarts the ranks; `signals` stops them
      v
    rank                prepares the rank's process, and then executes the script

Start with `plan`. On one host there is no ssh, and the command is itself the agent. Under srun or
mpirun, a task may also be a rank itself, with no agent: see `program.run_as_task`. torch is
imported only where it is needed, so `--help` is quick.
"""
