"""Support for the kernels' tests: shared cases, and emulators for other processors and CUDA."""
