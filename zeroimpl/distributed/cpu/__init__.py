"""Moving tensors between CPU ranks. A job on NCCL needs nothing here to train.

gloo.py          opens gloo connections, and waits for collectives that gloo's threads run
direct.py        all-gather and reduce-scatter as point-to-point sends over gloo
peer_memory.py   the same between ranks of one host, by reading the peer's memory
"""
