"""Products of stacks of matrices, at a stated precision."""

import jax
import jax.numpy as jnp


def multiply(a: jax.Array, b: jax.Array, precision: str = "highest") -> jax.Array:
    """a @ b. `precision` applies to float32 and wider; 16-bit operands multiply exactly anyway."""
    return jnp.matmul(a, b, precision=precision if a.dtype.itemsize > 2 else "default")


def adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


def scale_to_unit_max(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each matrix over its largest magnitude, which keeps squares in range, and that divisor."""
    largest = jnp.abs(x).max((-2, -1), keepdims=True)
    largest = jnp.where(largest == 0, 1, largest)
    return x / largest.astype(x.dtype), largest
