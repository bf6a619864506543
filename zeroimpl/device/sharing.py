"""Running several NCCL ranks on one GPU, to test a job on a host that has too few.

NCCL refuses two ranks whose GPU and host are both the same (`initTransportsRank` in its init.cc).
It knows a host by NCCL_HOSTID if that is set. So ranks that each name a host of their own may share
a GPU, and they then talk through sockets, as separate hosts would.
"""

import os
import socket

import torch.distributed as dist


def share_gpus() -> None:
    """Let this rank share a GPU with others over NCCL. Call it on all ranks of a job on one host.

    NCCL reads its variables once, so call it before making a process group or an engine. The GPU
    runs one process at a time, so a collective takes milliseconds: this is for tests only.
    """
    if dist.is_initialized():
        raise RuntimeError(
            "share_gpus() came too late for NCCL. Call it before init_process_group, and before "
            "making an engine."
        )
    ranks = os.environ.get("WORLD_SIZE")
    if ranks and os.environ.get("LOCAL_WORLD_SIZE", ranks) != ranks:
        raise RuntimeError(
            "share_gpus() connects the ranks through the loopback, but this job has several "
            "hosts. Start at most one rank for each GPU, or use gloo."
        )
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return  # The user has chosen NCCL's own way to share a GPU, which 2.30 brought.
    os.environ |= {
        "NCCL_HOSTID": f"{socket.gethostname()}-{os.getpid()}",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_MNNVL_ENABLE": "0",  # or NCCL may merge the "hosts" again, as one NVLink domain
    }
