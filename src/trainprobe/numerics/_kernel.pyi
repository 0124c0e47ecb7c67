from collections.abc import Callable
from typing import SupportsInt

def scan(
    address: int,
    kind: int | bytes,  # an index into scan.KINDS, or the float32 value of each of 256 bytes
    shape: tuple[int, ...],
    strides: tuple[int, ...],  # in elements
    storage_offset: SupportsInt,  # in elements; already part of the address
    storage_bytes: int,  # -1 when the caller vouches for the memory
    threads: Callable[[], int],  # asked only about large tensors
    placement: tuple[int, tuple[int, ...], int] | None,
    /,
) -> bytes: ...
def sketch_rows(
    address: int, is_bfloat16: bool, rows: int, signs: bytes, kept: bytes | None, /
) -> bytes: ...
def variants() -> tuple[str, ...]: ...
def use(name: str, /) -> None: ...
def scan_address() -> int: ...
