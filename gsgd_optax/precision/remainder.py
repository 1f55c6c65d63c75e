"""A 16-bit weight's rounding error, as an integer fraction of the weight's ULP.

A remainder of n bits counts ULP / 2**n, from −1/2 ULP to just below +1/2 ULP. For bfloat16 it is
the next n bits of the float32, read as a signed integer, so it counts away from zero.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.precision.rounding import EXPONENT_MASK, U32, draw_bits, from_bits, to_bits

REMAINDER_DTYPES = {0: None, 8: jnp.int8, 16: jnp.int16}


def get_bit_count(remainder: jax.Array | None) -> int:
    return 0 if remainder is None else 8 * remainder.dtype.itemsize


def _get_float16_ulp(x: jax.Array) -> jax.Array:
    info = jnp.finfo(jnp.float16)
    return jnp.maximum(from_bits(to_bits(x) & EXPONENT_MASK), float(info.tiny)) * float(info.eps)


@jax.custom_jvp
def add_remainder(weight: jax.Array, remainder: jax.Array) -> jax.Array:
    """The float32 master weight. It is within half a ULP of `weight`, whatever the remainder."""
    x, bit_count = weight.astype(jnp.float32), get_bit_count(remainder)
    if weight.dtype == jnp.bfloat16:
        offset = remainder.astype(jnp.int32) << (16 - bit_count)
        master = from_bits(to_bits(x) + offset.astype(U32))
    else:  # Toward zero from a power of two, the ULP is half as large.
        ulp = _get_float16_ulp(jnp.where((remainder < 0) == (x > 0), x * (1 - 2.0**-12), x))
        master = x + remainder.astype(jnp.float32) * 2.0**-bit_count * ulp
        master = jnp.where(master - x < ulp / 2, master, x)  # A stale one can round up to a tie.
    return jnp.where(jnp.isnan(master), x, master)  # As from a stale remainder on a zero weight.


add_remainder.defjvps(lambda tangent, *_: tangent.astype(jnp.float32), None)


def _split_bfloat16(target: jax.Array, key: Any, bit_count: int) -> tuple[Any, Any]:
    bits, dropped_bits = to_bits(target), 16 - bit_count
    if dropped_bits:
        bits = bits + draw_bits(key, target.shape, dropped_bits)
    half_ulp = U32(0x8000 if bit_count else 0)
    return from_bits((bits + half_ulp) & U32(0xFFFF0000)), bits >> dropped_bits


def _split_float16(target: jax.Array, key: Any, bit_count: int) -> tuple[Any, Any]:
    ulp = _get_float16_ulp(target)
    units = target / ulp * 2.0**bit_count
    uniform = draw_bits(key, target.shape, 24).astype(jnp.float32) * 2.0**-24
    is_rounded_up = uniform < units - jnp.floor(units)
    count = jnp.floor(units).astype(jnp.int32) + is_rounded_up.astype(jnp.int32)
    ulp_count = (count + 2**bit_count // 2) >> bit_count
    return ulp_count.astype(jnp.float32) * ulp, count


def _store_after(x: jax.Array, dependency: jax.Array) -> jax.Array:
    """`x`, in a buffer that XLA's CPU backend fills only once the boolean `dependency` is known.

    It computes a division once, where it would repeat cheaper operations in each consumer.
    """
    return x / jnp.where((x == 0) & dependency, 2, 1).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def split_step(
    master: jax.Array,
    step: jax.Array,
    weight: jax.Array,
    key: Any,
    update_dtype: Any,
    bit_count: int,
    dependency: Any = True,
) -> tuple[jax.Array, jax.Array]:
    """The update from `weight` to the 16-bit value nearest `master + step`, and the remainder.

    What `bit_count` more bits cannot hold is rounded stochastically. The update is exact while the
    weight changes by less than a factor of two, and is otherwise rounded to `update_dtype`.

    A CPU kernel has one result, so there the sum is stored for the two kernels that read it. With a
    `dependency` from the previous leaf, the leaves reuse one buffer for it.
    """
    target = master + step
    if bit_count:
        target = jax.lax.platform_dependent(
            target, dependency, cpu=_store_after, default=lambda x, _: x
        )
    split = _split_bfloat16 if weight.dtype == jnp.bfloat16 else _split_float16
    new_weight, low_bits = split(target, key, bit_count)
    is_in_range = jnp.abs(target) <= float(jnp.finfo(weight.dtype).max)
    update = jnp.where(is_in_range, new_weight - weight.astype(jnp.float32), target)
    # The select is needed in range too: ptxas 13.0 compiles a 16-bit store of a float's low bits
    # as a conversion of its value.
    low_bits = jnp.where(is_in_range, low_bits, 0)
    return update.astype(update_dtype), low_bits.astype(REMAINDER_DTYPES[bit_count] or jnp.int8)


@split_step.defjvp
def _split_step_jvp(update_dtype: Any, bit_count: int, primals: Any, tangents: Any) -> Any:
    update, remainder = split_step(*primals[:4], update_dtype, bit_count, primals[4])
    zeros = jnp.zeros(remainder.shape, jax.dtypes.float0)
    return (update, remainder), (tangents[1].astype(update_dtype), zeros)
