from collections.abc import Sequence

NORM_SCRATCH: int

def check_device(device: int) -> None: ...
def adam(
    rows: Sequence[tuple[int, int, int, int, int, int, int, int, bool, Sequence[float]]],
    device: int,
    stream: int,
) -> None: ...
def squared_norm(
    data: int, dtype: int, length: int, scratch: int, total: int, device: int, stream: int
) -> None: ...
