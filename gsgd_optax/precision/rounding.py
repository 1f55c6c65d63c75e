"""Random bits for stochastic rounding, and rounding to bfloat16."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

U32 = np.uint32  # A JAX constant would start the backend when the package is imported.
EXPONENT_MASK = U32(0x7F800000)
MANTISSA_BITS = 23


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, U32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def make_key(rounding_count: jax.Array | None, salt: str) -> jax.Array | None:
    """Two random uint32 words for one step of one field, or None without a counter."""
    if rounding_count is None:
        return None
    seeds = np.array([zlib.crc32(f"{salt}{word}".encode()) for word in range(2)], U32)
    words = rounding_count * U32(0x9E3779B9) + seeds
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finalizer.
        words = (words ^ (words >> shift)) * U32(multiplier)
    # The barrier keeps the hash out of the elementwise kernels, which would repeat it.
    return lax.optimization_barrier(words ^ (words >> 16))


def draw_bits(key: jax.Array, shape: tuple[int, ...], bit_count: int) -> jax.Array:
    """Uniform integers below 2**bit_count: the high bits of a·index + b, with key = (a, b).

    They are independent between steps and pairwise between elements, cost one multiply-add, and
    are the same on every replica.
    """
    index, stride = jnp.zeros(shape, U32), 1
    for axis in reversed(range(len(shape))):
        index = index + lax.broadcasted_iota(U32, shape, axis) * U32(stride)
        stride = stride * shape[axis] % 2**32
    return (index * key[0] + key[1]) >> (32 - bit_count)


@jax.custom_jvp
def round_to_bfloat16(x: jax.Array, key: jax.Array) -> jax.Array:
    """Round float32 to bfloat16 stochastically, without bias. A finite value stays finite."""
    largest = np.float32(jnp.finfo(jnp.bfloat16).max)
    bits = to_bits(x)
    rounded = jnp.where(jnp.abs(x) < largest, bits + draw_bits(key, x.shape, 16), bits)
    return from_bits(rounded & U32(0xFFFF0000)).astype(jnp.bfloat16)


round_to_bfloat16.defjvps(lambda tangent, *_: tangent.astype(jnp.bfloat16), None)
