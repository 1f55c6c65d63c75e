"""Orthonormal bases that track the leading eigenvectors of a stack of covariance matrices."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.matrix.polar import adjoint, multiply, scale_to_unit_max


class Basis(NamedTuple):
    """An orthonormal Q whose first columns U follow the leading eigenvectors of C = avg(G Gᵀ).

    In a full basis U is all of Q. Otherwise Q is the block reflector I − P Yᵀ with Y = E − U,
    where E is the first columns of I, so that time and memory are linear in the axis.
    """

    u: jax.Array
    sketch: jax.Array  # C U
    p: jax.Array | None

    @staticmethod
    @functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))  # One compilation in an eager init.
    def make_identity(matrix_count: int, size: int, rank: int | None, dtype: Any) -> "Basis":
        # Up to twice the rank, the dense product costs no more than the reflector.
        is_full = rank is None or size <= 2 * rank
        eye = jnp.eye(size, size if is_full else rank, dtype=dtype)
        u = jnp.broadcast_to(eye, (matrix_count, *eye.shape))
        return Basis(u, jnp.zeros_like(u), None if is_full else jnp.zeros_like(u))

    def _get_y(self) -> jax.Array:
        eye = jnp.eye(self.u.shape[-2], self.u.shape[-1], dtype=self.u.dtype)
        return jnp.broadcast_to(eye, self.u.shape) - self.u

    def rotate_in(self, x: jax.Array, precision: str) -> jax.Array:
        """Qᵀ x"""
        if self.p is None:
            return multiply(adjoint(self.u), x, precision)
        return x - multiply(self._get_y(), multiply(adjoint(self.p), x, precision), precision)

    def rotate_out(self, x: jax.Array, precision: str) -> jax.Array:
        """Q x"""
        if self.p is None:
            return multiply(self.u, x, precision)
        return x - multiply(self.p, multiply(adjoint(self._get_y()), x, precision), precision)

    def add_gradient(self, g: jax.Array, decay: Any, precision: str) -> "Basis":
        """C ← decay·C + G Gᵀ"""
        g = g.astype(self.u.dtype)
        increment = multiply(g, multiply(adjoint(g), self.u, precision), precision)
        return self._replace(sketch=decay * self.sketch + increment)

    def refresh(self) -> "Basis":
        """One step of power iteration: U ← QR(C U)."""
        # On CPU, a batched LAPACK call blocks a thread of XLA's pool while its parts wait for that
        # pool, so concurrent calls can deadlock. A call on one matrix runs on its own thread.
        return jax.lax.platform_dependent(
            self,
            cpu=lambda stack: jax.lax.map(_refresh_matrix, stack),
            default=Basis._refresh_batch,
        )

    def _refresh_batch(self) -> "Basis":
        # A small multiple of the old basis decides the directions in which there is no gradient.
        target = scale_to_unit_max(self.sketch)[0] + 1e-5 * self.u
        u, r = jnp.linalg.qr(target)
        if self.p is None:  # Keep each vector's sign, so that the averages in the basis stay valid.
            should_flip = jnp.diagonal(r, axis1=-2, axis2=-1).real < 0
        else:  # Where Householder QR skipped a reflection, make it, or Y would be singular.
            should_flip = jnp.linalg.qr(jax.lax.stop_gradient(target), mode="raw")[1] == 0
        u = jnp.where(should_flip[..., None, :], -u, u)
        basis = Basis(u, multiply(self.sketch, multiply(adjoint(self.u), u)), None)
        if self.p is None:
            return basis
        y = basis._get_y()
        return basis._replace(p=multiply(y, adjoint(jnp.linalg.inv(y[..., : y.shape[-1], :]))))


# It stays a call on one matrix under the caller's vmap. sequential_vmap has no reverse derivative.
_refresh_matrix = jax.custom_jvp(jax.custom_batching.sequential_vmap(Basis._refresh_batch))
_refresh_matrix.defjvp(lambda primals, tangents: jax.jvp(Basis._refresh_batch, primals, tangents))
