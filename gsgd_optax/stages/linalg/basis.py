"""Orthonormal bases Q that track the eigenvectors of C = avg(G Gᵀ), for a stack of matrices.

A refresh is one step of power iteration, U ← QR(C U), on the tracked columns U of Q.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.stages.linalg import qr
from gsgd_optax.stages.linalg.products import adjoint, multiply, scale_to_unit_max


def _regularize_target(power: jax.Array, u: jax.Array) -> jax.Array:
    """A small multiple of the old basis decides the directions in which there is no gradient."""
    return scale_to_unit_max(power)[0] + 1e-5 * u


class FullBasis(NamedTuple):
    u: jax.Array
    covariance: jax.Array

    def rotate_in(self, x: jax.Array, precision: str) -> jax.Array:
        return multiply(adjoint(self.u), x, precision)

    def rotate_out(self, x: jax.Array, precision: str) -> jax.Array:
        return multiply(self.u, x, precision)

    def add_gradient(self, g: jax.Array, decay: Any, precision: str) -> "FullBasis":
        increment = multiply(g, adjoint(g), precision)
        return self._replace(covariance=decay * self.covariance + increment)

    def refresh_vectors(self, precision: str) -> "FullBasis":
        target = _regularize_target(multiply(self.covariance, self.u, precision), self.u)
        u = qr.compute_q_factor(target, precision)
        return self._replace(u=jnp.where(jnp.isnan(u).any((1, 2), keepdims=True), self.u, u))


class LowRankBasis(NamedTuple):
    """Q = I − W Vᵀ, a product of reflections, so that time and memory are linear in the axis."""

    w: jax.Array
    v: jax.Array
    sketch: jax.Array  # C U

    def get_u(self) -> jax.Array:
        size, rank = self.w.shape[-2:]
        columns = jnp.eye(size, rank, dtype=self.w.dtype)[None]
        return columns - multiply(self.w, adjoint(self.v[:, :rank]))

    def rotate_in(self, x: jax.Array, precision: str) -> jax.Array:
        return x - multiply(self.v, multiply(adjoint(self.w), x, precision), precision)

    def rotate_out(self, x: jax.Array, precision: str) -> jax.Array:
        return x - multiply(self.w, multiply(adjoint(self.v), x, precision), precision)

    def add_gradient(self, g: jax.Array, decay: Any, precision: str) -> "LowRankBasis":
        increment = multiply(g, multiply(adjoint(g), self.get_u(), precision), precision)
        return self._replace(sketch=decay * self.sketch + increment)

    def refresh_vectors(self, precision: str) -> "LowRankBasis":
        u = self.get_u()
        w, v, _ = qr.compute_reflectors(_regularize_target(self.sketch, u))
        new_u = LowRankBasis(w, v, self.sketch).get_u()
        return LowRankBasis(w, v, multiply(self.sketch, multiply(adjoint(u), new_u)))


Basis = FullBasis | LowRankBasis


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))  # One compilation in an eager init.
def make_identity_basis(matrix_count: int, size: int, rank: int | None, dtype: Any) -> Basis:
    # Up to twice the rank, the dense product costs no more than the reflections.
    if rank is not None and size > 2 * rank:
        return LowRankBasis(*(jnp.zeros((matrix_count, size, rank), dtype) for _ in range(3)))
    u = jnp.broadcast_to(jnp.eye(size, dtype=dtype), (matrix_count, size, size))
    return FullBasis(u, jnp.zeros_like(u))
