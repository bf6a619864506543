from collections.abc import Sequence

from zeroimpl.kernels.tensors import Row

NORM_SCRATCH: int

def check_device(device: int) -> None: ...
def update(rows: Sequence[Row], device: int, stream: int) -> None: ...
def squared_norm(
    data: int, dtype: int, length: int, scratch: int, total: int, device: int, stream: int
) -> None: ...
