"""The update of offloaded state, on a worker thread behind the passes. It changes no bit.

serial        | forward | backward | update | forward | backward | update |
overlapped    | forward | backward | forward | backward |
                          | early  | update |  | early  |

update.py        the step's side: one job for each unit, in the order of the next forward
speculation.py   early updates during backward, which write to spare shards
jobs.py          the worker's side: the queue of jobs, and their claims on shards
"""

from zeroimpl.optim.overlap.update import OverlappedUpdate

__all__ = ["OverlappedUpdate"]
