"""What the native backend stores about a model, besides its library."""

from msgspec import Struct


class CompiledModel(Struct, frozen=True):
    source_checksum: str  # covers the C source and compiler flags. Models of one architecture share a library.
    lanes: int
    shapes: dict[str, tuple[int, ...]]
    auxiliary_offsets: dict[str, int]  # the index in the scratch memory at which Python writes each auxiliary input
    scratch_floats: int
    weights: bytes
