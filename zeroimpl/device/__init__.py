"""The device that a rank computes on, and the host memory beside it. Start with `device.py`.

device.py         `Device`: the interface for memory, streams and events, implemented for CPUs
accelerators.py   the same for CUDA and other accelerators
choice.py         which device a rank uses
host.py           host memory for offloading, pinned if a GPU is to copy it
memory.py         page-aligned memory from the operating system
heap.py           measuring and trimming the C allocator's heap
available.py      how much host memory the job may still take
worker.py         the host thread that updates offloaded state
cores.py          which cores that worker gets
machine.py        the host's cores, NUMA nodes and CPU quota
affinity.py       pinning threads to CPUs
rng.py            the state of the global random number generators
"""
