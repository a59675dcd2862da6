"""What the library states about each format. Code asks here, and infers nothing from a format's name."""

from typing import Literal, NamedTuple

from .. import _native


class Facts(NamedTuple):
    """Those of `FormatFacts`, in src/formats/facts.hpp, that Python needs."""

    blocking: Literal["along_rows", "flat", "rectangles"]
    default_block_size: tuple[int, int]  # Rows and columns.
    code_bits: int
    has_global_scale: bool
    has_scales_of_input_type: bool
    scales_sums: bool
    may_have_zero_points: bool
    may_search: bool


FORMATS = {name: Facts(**fields) for name, fields in _native.formats().items()}

# The tensors that a QuantizedTensor may have.
PARTS = tuple(_native.parts())

# Under double quantization, how many blocks' scales share one of `nested_scales`.
NESTED_BLOCK_SIZE = 256
