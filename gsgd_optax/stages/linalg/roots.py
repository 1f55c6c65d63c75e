"""Roots of stacks of positive semidefinite matrices, by matrix products alone."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.extend import abs_sq
from gsgd_optax.stages.linalg.products import multiply, scale_to_unit_max


def _compute_square_roots(a: jax.Array, least_eigenvalue: float) -> tuple[jax.Array, jax.Array]:
    """A^(1/2) and A^(−1/2) for eigenvalues up to 1, by the coupled Newton-Schulz iteration.

    Each iteration is scaled for the interval that still holds the eigenvalues (Chen and Chow 2014).
    """
    scales, low = [], math.sqrt(least_eigenvalue)
    while 1 - low > jnp.finfo(a.dtype).eps * 8:
        scales.append(min(math.sqrt(3 / (1 + low + low * low)), 1.7))  # √3 takes 1 to 0.
        low = min(scales[-1] * x * (3 - (scales[-1] * x) ** 2) / 2 for x in (low, 1))
    identity = jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=a.dtype), a.shape)

    def run_iteration(roots: Any, s: jax.Array) -> tuple[Any, None]:
        y, z = roots
        factor = 1.5 * s * identity - 0.5 * s**3 * multiply(z, y)
        return (multiply(y, factor), multiply(factor, z)), None

    return jax.lax.scan(run_iteration, (a, identity + 0 * a), jnp.array(scales, a.dtype))[0]


@functools.partial(jax.jit, static_argnums=(1, 2))
def compute_inverse_root(a: jax.Array, degree: int, eps: float) -> jax.Array:
    """A multiple of (A / ‖A‖_F + ε I)^(−1 / `degree`), for a degree of 2 or 4."""
    a = scale_to_unit_max(a)[0]
    norm = jnp.sqrt(jnp.maximum(abs_sq(a).sum((-2, -1), keepdims=True), 1)).astype(a.dtype)
    identity = jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=a.dtype), a.shape)
    a, least_eigenvalue = (a / norm + eps * identity) / (1 + eps), eps / (1 + eps) / 2
    if degree == 4:
        a, least_eigenvalue = _compute_square_roots(a, least_eigenvalue)[0], least_eigenvalue**0.5
    return _compute_square_roots(a, least_eigenvalue)[1]
