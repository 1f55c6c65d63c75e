"""The decoder of format 1's int8 state."""

from typing import Any

import numpy as np

from gsgd_optax.core.trees import is_float

_BLOCK_SIZE = 32
_DROPPED_BITS = 20  # Of float32's 23 mantissa bits.


def decode_int8(codes: Any, exponents: Any) -> np.ndarray:
    """The float32 values. A code counts eighths of an octave up from its block's lowest level."""
    codes, exponents = np.asarray(codes), np.asarray(exponents, np.int32)
    if is_float(codes):  # A complex leaf was stored unquantized.
        return codes
    shape = codes.shape or (1,)
    divisible_axes = [axis for axis, length in enumerate(shape) if length % _BLOCK_SIZE == 0]
    axis = divisible_axes[-1] if divisible_axes else shape.index(max(shape))
    lowest_levels = (exponents + 1) * 8 - (np.iinfo(codes.dtype).max + 1)
    lowest_levels = lowest_levels.take(np.arange(shape[axis]) // _BLOCK_SIZE, axis)
    code = codes.astype(np.int32).reshape(shape)
    levels = np.where(code == 0, 0, np.abs(code) + lowest_levels).astype(np.uint32)
    magnitude = (levels << _DROPPED_BITS).view(np.float32)
    return np.where(code < 0, -magnitude, magnitude).reshape(codes.shape)
