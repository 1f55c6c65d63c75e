"""Products of stacks of matrices, at a stated precision."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax


def multiply(a: jax.Array, b: jax.Array, precision: str = "highest") -> jax.Array:
    """a @ b. `precision` applies to float32 and wider; 16-bit operands multiply exactly anyway."""
    return jnp.matmul(a, b, precision=precision if a.dtype.itemsize > 2 else "default")


def call_rounded(function: Callable[..., Any], dtype: Any, *operands: Any) -> Any:
    """`function(*operands)`. An accelerator passes float32 operands in `dtype`, if there is one."""
    if dtype is None or any(x.dtype != jnp.float32 for x in jax.tree.leaves(operands)):
        return function(*operands)

    def call_in_dtype(*operands: Any) -> Any:
        return optax.tree.cast(function(*optax.tree.cast(operands, dtype)), jnp.float32)

    return jax.lax.platform_dependent(*operands, cpu=function, default=call_in_dtype)


def adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


def scale_to_unit_max(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each matrix over its largest magnitude, which keeps squares in range, and that divisor."""
    largest = jnp.abs(x).max((-2, -1), keepdims=True)
    largest = jnp.where(largest == 0, 1, largest)
    return x / largest.astype(x.dtype), largest
