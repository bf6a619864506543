"""`zeroimpl run`. Only `agent` and its `rendezvous` import torch.

    zeroimpl run        `plan` makes one Job for each host
      |  ssh            `ssh` sends each host its Job, and `remote` receives it
      v
    agent               torchrun's agent starts and restarts the ranks; `signals` stops them
      v
    rank                prepares the process, and then becomes the script

On one host, the command is itself the agent.
"""
