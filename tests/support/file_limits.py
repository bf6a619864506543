"""Making writes fail, as a full disk does."""

import gc
import resource
import signal
from contextlib import contextmanager


@contextmanager
def files_of_at_most(nbytes):
    gc.collect()  # an old group's FileStore writes as it is freed, and aborts if it cannot
    handler, limits = (
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
