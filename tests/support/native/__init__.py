"""Runs the kernels' sources for processors other than this one."""
