"""A rendezvous for jobs on one host, whose store listens on the loopback only.

torchrun's own rendezvous serves one or two stores on every interface. They ask for no password, and
ranks trust the addresses that they read there, so other hosts should not reach them.
"""

import argparse
from contextlib import AbstractContextManager, nullcontext

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    rendezvous_handler_registry,
)
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from zeroimpl.cluster import LOOPBACK
from zeroimpl.distributed.default_group import serving_on_loopback
from zeroimpl.distributed.rendezvous import serve_store
from zeroimpl.launch.job import LOOPBACK_RENDEZVOUS, Job


class _LoopbackRendezvous(RendezvousHandler):
    """The rendezvous of an agent that has no other to wait for.

    Each start of the ranks gets a new store, so that after a restart none reads the address of a
    dead peer.
    """

    def __init__(self, parameters: RendezvousParameters) -> None:
        self._run_id = parameters.run_id
        _, self._port = parse_rendezvous_endpoint(parameters.endpoint, 0)
        self._store: dist.TCPStore | None = None

    def next_rendezvous(self) -> RendezvousInfo:
        self._store = None  # frees a port that the user has chosen
        try:
            self._store = serve_store(LOOPBACK, self._port)
        except OSError as error:
            raise RendezvousConnectionError from error
        # The agent holds on to the store that it gets, which would keep the port taken after a
        # restart. So it gets an in-memory store, and only the ranks use the TCP one.
        place = RendezvousStoreInfo(LOOPBACK, self._store.port)
        return RendezvousInfo(dist.HashStore(), 0, 1, place)

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return LOOPBACK_RENDEZVOUS

    def get_run_id(self) -> str:
        return self._run_id

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """No other agent could join anyway."""

    def shutdown(self) -> bool:
        self._store = None
        return True


rendezvous_handler_registry.register(LOOPBACK_RENDEZVOUS, _LoopbackRendezvous)


def listening(job: Job, options: argparse.Namespace) -> AbstractContextManager[None]:
    """Return a context in which agents that share one host rendezvous on the loopback.

    That happens where srun or mpirun has started several agents on one host. The first serves their
    store. For any other job, the context does nothing.
    """
    if not job.one_host or options.nnodes == "1":
        return nullcontext()
    if options.rdzv_backend == "static":
        return serving_on_loopback(options.master_port, options.node_rank == 0)
    _, port = parse_rendezvous_endpoint(options.rdzv_endpoint, 0)
    return serving_on_loopback(port, options.rdzv_conf.startswith("is_host=1"))
