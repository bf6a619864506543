"""The disk: the I/O engine alone (`aio`), and training with all state in swap files (`nvme`)."""
