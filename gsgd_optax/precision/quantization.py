"""One byte a value, relative to a bound on the magnitudes in its block.

A code is an exponent and three mantissa bits, so its steps are at most an eighth of the value. With
s a power of two below the bound, a signed code holds 1 + |x|/s, which has steps of s/8 near zero
and reaches 2**16 times below the bound. An unsigned code, for squares, holds x/s and reaches 2**27
times below it. A smaller square rounds up to s, since zero would make the step infinite. Codes also
reach 3.75 and 15 times above the bound, for the noise that stochastic rounding accumulates.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gsgd_optax.precision.rounding import (
    EXPONENT_MASK,
    MANTISSA_BITS,
    U32,
    draw_bits,
    from_bits,
    to_bits,
)

MAX_BLOCK_SIZE = 256
# (shard count, least block size), from the best cut to the worst.
_CUTS = ((16, 64), (8, 64), (16, 32), (8, 32), (4, 32), (2, 32), (1, 32))
_DROPPED_BITS = MANTISSA_BITS - 3
_ONE_BITS = U32(0x3F800000)


@functools.cache
def choose_blocks(shape: tuple[int, ...]) -> tuple[int, int]:
    """The axis that is cut into blocks, and their size.

    It prefers a cut that leaves whole blocks on many shards. If no axis divides, the longest is
    padded.
    """
    for shard_count, min_size in _CUTS:
        for axis in reversed(range(len(shape))):
            for size in range(MAX_BLOCK_SIZE, min_size - 1, -1):
                if shape[axis] % (size * shard_count) == 0:
                    return axis, size
    return shape.index(max(shape)), 64


def compute_block_maxima(x: jax.Array) -> jax.Array:
    """The largest magnitude in each block, in float32."""
    # Magnitudes are ordered like their bits, with NaN on top. XLA's CPU backend fuses a reduction
    # with its input only for integers, and only over axes of at most 32.
    bits = jnp.atleast_1d(to_bits(jnp.abs(x).astype(jnp.float32)))
    axis, size = choose_blocks(bits.shape)
    bits = jnp.pad(bits, [(0, -length % size * (i == axis)) for i, length in enumerate(bits.shape)])
    inner_size = max(n for n in range(1, 33) if size % n == 0)
    block_shape = bits.shape[axis] // size, size // inner_size, inner_size
    blocks = bits.reshape(*bits.shape[:axis], *block_shape, *bits.shape[axis + 1 :])
    return from_bits(blocks.max((axis + 1, axis + 2)))


def _expand_blocks(values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Repeat each block's value for its elements."""
    full_shape = shape or (1,)
    axis, size = choose_blocks(full_shape)
    before, after = values.shape[: axis + 1], values.shape[axis + 1 :]
    repeated = jnp.repeat(jnp.expand_dims(values, axis + 1), size, axis + 1)
    repeated = repeated.reshape(*before[:-1], before[-1] * size, *after)
    return lax.slice_in_dim(repeated, 0, full_shape[axis], axis=axis).reshape(shape)


def _get_scale(bounds: jax.Array, dtype: Any) -> jax.Array:
    """s, which is a normal number, as is its inverse."""
    offset = U32((27 if dtype == jnp.uint8 else 13) << MANTISSA_BITS)
    exponent = to_bits(bounds.astype(jnp.float32)) & EXPONENT_MASK
    return from_bits(jnp.maximum(exponent, offset + U32(1 << MANTISSA_BITS)) - offset)


def _expand_scale(scale: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    # The barrier has XLA compute all scales in one small kernel, and update the bounds in place.
    scale = lax.optimization_barrier(scale.astype(jnp.bfloat16))
    return _expand_blocks(scale, shape).astype(jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def encode(x: jax.Array, bounds: jax.Array, key: Any, dtype: Any) -> jax.Array:
    """The int8 or uint8 codes of a float32 array, rounded stochastically."""
    scale, random = _get_scale(bounds, dtype), draw_bits(key, x.shape, _DROPPED_BITS)
    # Each branch ends in a product of two bytes, which XLA does not repeat in its consumers on CPU.
    if dtype == jnp.uint8:
        offset = to_bits(x) + random - to_bits(_expand_scale(scale, x.shape))
        code = offset.astype(jnp.int32) >> _DROPPED_BITS
        return jnp.minimum(code, 255).astype(dtype) * (code > 0).astype(dtype)
    inverse_scale = _expand_scale(from_bits(2 * _ONE_BITS - to_bits(scale)), x.shape)
    offset = to_bits(jnp.abs(x) * inverse_scale + 1) + random - _ONE_BITS
    code = jnp.minimum(offset >> _DROPPED_BITS, U32(127))
    return code.astype(dtype) * ((to_bits(x).astype(jnp.int32) >> 31) | 1).astype(dtype)


@encode.defjvp
def _encode_jvp(*_: Any) -> Any:
    raise ValueError(
        "state_dtype=int8 cannot be differentiated through, as integers carry no derivative. "
        "Use state_dtype=bfloat16 or None."
    )


def decode(codes: jax.Array, bounds: jax.Array) -> jax.Array:
    """The float32 values. Signed codes are NaN in a block whose bound is not finite."""
    scale = _get_scale(bounds, codes.dtype)
    if codes.dtype == jnp.uint8:
        scale = _expand_scale(jnp.where(bounds == 0, 0, scale), codes.shape)
        return from_bits((codes.astype(U32) << _DROPPED_BITS) + to_bits(scale))
    scale = _expand_scale(scale + 0 * bounds.astype(jnp.float32), codes.shape)
    code = codes.astype(jnp.int32)
    magnitude = from_bits((jnp.abs(code).astype(U32) << _DROPPED_BITS) + _ONE_BITS) - 1
    return jnp.where(code < 0, -magnitude, magnitude) * scale
