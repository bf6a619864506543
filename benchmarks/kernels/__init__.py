"""The optimizer kernels: on the processor (`cpu`), and on a GPU (`cuda`)."""
