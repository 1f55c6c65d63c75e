"""Products of stacks of matrices, at a stated precision."""

from typing import Any

import jax
import jax.numpy as jnp


def multiply(
    a: jax.Array, b: jax.Array, precision: str = "highest", dtype: Any = None
) -> jax.Array:
    """a @ b. `precision` applies to float32 and wider; 16-bit operands multiply exactly anyway.

    With `dtype`, an accelerator rounds the operands and the result to it.
    """
    if dtype is None:
        return jnp.matmul(a, b, precision=precision if a.dtype.itemsize > 2 else "default")
    return jax.lax.platform_dependent(
        a,
        b,
        cpu=lambda a, b: multiply(a, b, precision),
        default=lambda a, b: multiply(a.astype(dtype), b.astype(dtype)).astype(a.dtype),
    )


def adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


def scale_to_unit_max(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each matrix over its largest magnitude, which keeps squares in range, and that divisor."""
    largest = jnp.abs(x).max((-2, -1), keepdims=True)
    largest = jnp.where(largest == 0, 1, largest)
    return x / largest.astype(x.dtype), largest
