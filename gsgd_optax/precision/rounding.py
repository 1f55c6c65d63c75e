"""Random bits for stochastic rounding, and rounding to bfloat16."""

import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

U32 = np.uint32  # A JAX constant would start the backend when the package is imported.
EXPONENT_MASK = U32(0x7F800000)
MANTISSA_BITS = 23
# With this key `draw_bits` returns one half. A value that is rounded only once needs no noise.
NEAREST_ROUNDING_KEY = U32(0), U32(2**31)


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, U32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def make_keys(rounding_count: Any, salt: str) -> Iterator[Any]:
    """Two random uint32 words for one step of one field, once for each leaf. None without a count.

    A GPU merges the kernels that share an array, such as these words or the bits drawn from them,
    and compiles each merged kernel anew. So each leaf gets its own copy, as two scalars, and the
    leaves of one shape then share one compiled kernel.
    """

    def hash_count(seed: str) -> jax.Array:
        word = rounding_count * U32(0x9E3779B9) + U32(zlib.crc32(seed.encode()))
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finalizer.
            word = (word ^ (word >> shift)) * U32(multiplier)
        return word ^ (word >> 16)

    key = None if rounding_count is None else (hash_count(f"{salt}0"), hash_count(f"{salt}1"))
    while True:
        yield (key := key and lax.optimization_barrier(key))


def draw_bits(key: Any, shape: tuple[int, ...], bit_count: int) -> jax.Array:
    """Uniform integers below 2**bit_count: the high bits of a·index + b, with key = (a, b).

    They are independent between steps and pairwise between elements, cost one multiply-add, and
    are the same on every replica.
    """
    product = lax.broadcasted_iota(U32, shape, 0) * key[0] if shape else U32(0)
    for axis in range(1, len(shape)):  # Horner's rule, in which leaves share no index array.
        product = product * U32(shape[axis]) + lax.broadcasted_iota(U32, shape, axis) * key[0]
    return (product + key[1]) >> (32 - bit_count)


@jax.custom_jvp
def round_to_bfloat16(x: jax.Array, key: Any) -> jax.Array:
    """Round float32 to bfloat16 stochastically, without bias. A finite value stays finite."""
    largest = np.float32(jnp.finfo(jnp.bfloat16).max)
    bits = to_bits(x)
    rounded = jnp.where(jnp.abs(x) < largest, bits + draw_bits(key, x.shape, 16), bits)
    return from_bits(rounded & U32(0xFFFF0000)).astype(jnp.bfloat16)


round_to_bfloat16.defjvps(lambda tangent, *_: tangent.astype(jnp.bfloat16), None)
