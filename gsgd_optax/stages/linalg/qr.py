"""The Q of a QR factorization, without the solver whose batched form takes seconds on a GPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gsgd_optax.extend import abs_sq
from gsgd_optax.stages.linalg.products import adjoint, multiply

MAX_REFLECTED_COLUMNS = 32
_BLOCK_SIZE, _CPU_BLOCK_SIZE = 256, 32
_MAX_PASS_COUNT = 12


def _sum_squares(x: jax.Array, axis: int | tuple[int, ...]) -> jax.Array:
    return abs_sq(x).sum(axis, keepdims=True)


def compute_reflectors(target: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """W and V of Householder's Q = I − W Vᴴ, for a few columns, and the phases of R's diagonal."""
    rows, columns = (lax.broadcasted_iota("int32", target.shape, axis) for axis in (1, 2))
    rows = rows[..., :1]

    def reflect_column(j: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        def subtract_product(x: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
            return x - (left * (right.conj() * x).sum(1, keepdims=True)).sum(2, keepdims=True)

        w, v, _ = carry
        x = jnp.where(
            rows >= j, subtract_product(lax.dynamic_slice_in_dim(target, j, 1, 2), v, w), 0
        )
        square, pivot = _sum_squares(x, 1), jnp.where(rows == j, x, 0).sum(1, keepdims=True)
        norm = jnp.sqrt(jnp.where(square == 0, 1, square))
        phase = jnp.where(pivot == 0, 1, jnp.sign(pivot))
        # The reflection I − u uᴴ, with ‖u‖² = 2, takes x to −phase·‖x‖ e_j.
        u = jnp.where(rows == j, x + phase * norm, x)
        u /= jnp.sqrt(norm * jnp.where(square == 0, 0.5, norm + abs(pivot))).astype(u.dtype)
        new_columns = subtract_product(u, w, v), u, -phase
        return tuple(
            jnp.where(columns[:, : old.shape[1]] == j, new, old)
            for new, old in zip(new_columns, carry, strict=True)
        )

    zeros = jnp.zeros_like(target)
    return lax.fori_loop(0, target.shape[2], reflect_column, (zeros, zeros, zeros[:, :1]))


def _invert_cholesky_factor(gram: jax.Array) -> jax.Array:
    """R⁻¹ for the upper triangular R of RᴴR = `gram`."""
    identity = jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=gram.dtype), gram.shape)
    lower = lax.linalg.cholesky(gram, symmetrize_input=False)
    return adjoint(lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True))


def _invert_by_elimination(gram: jax.Array) -> jax.Array:
    """The same without LAPACK, whose threads take seconds to meet on a busy CPU."""
    size = gram.shape[-1]
    rows = jnp.arange(size)[None, :, None]

    def eliminate_column(j: jax.Array, x: jax.Array) -> jax.Array:
        column = lax.dynamic_slice_in_dim(x, j, 1, 2)
        scale = lax.rsqrt(lax.dynamic_slice_in_dim(column, j, 1, 1).real).astype(x.dtype)
        row = lax.dynamic_slice_in_dim(x, j, 1, 1) * scale
        return jnp.where(rows == j, row, x - jnp.where(rows > j, column * scale, 0) * row)

    identity = jnp.broadcast_to(jnp.eye(size, dtype=gram.dtype), gram.shape)
    x = lax.fori_loop(0, size, eliminate_column, jnp.concatenate([gram, identity], 2))
    return adjoint(x[..., size:])  # x is now [R, R⁻ᴴ].


def _orthonormalize_block(q: jax.Array, block: jax.Array, precision: str, invert: Any) -> jax.Array:
    """Repeat a projection out of `q` and a shifted Cholesky QR, until they change little."""
    size, eps = block.shape[-1], float(jnp.finfo(block.dtype).eps)
    identity = jnp.eye(size, dtype=block.dtype)[None]

    def run_pass(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        x, _, pass_count = carry
        x -= multiply(q, multiply(adjoint(q), x, precision), precision)
        gram = multiply(adjoint(x), x)
        is_near = _sum_squares(gram - identity, (1, 2)) < 0.25
        # The shift exceeds the Gram matrix's rounding error, so that its factor exists.
        shift = jnp.where(is_near, 0, 8 * size * eps).astype(gram.dtype)
        inverse = invert(gram * (1 + shift * identity))
        return multiply(x, inverse), is_near | jnp.isnan(gram[:, :1, :1]), pass_count + 1

    def should_repeat(carry: tuple[jax.Array, ...]) -> jax.Array:
        return ~carry[1].all() & (carry[2] < _MAX_PASS_COUNT)

    start: Any = block, jnp.isnan(block[:, :1, :1]), 0
    x, is_done, _ = lax.while_loop(should_repeat, run_pass, start)
    return jnp.where(is_done, x, jnp.nan)


def _run_gram_schmidt(target: jax.Array, precision: str, max_size: int, invert: Any) -> jax.Array:
    size = target.shape[-1]
    block_count = -(-size // max_size)
    block_size = -(-size // block_count)

    def add_block(index: jax.Array, q: jax.Array) -> jax.Array:
        # The last block may overlap the one before it, whose columns there are computed again.
        start = jnp.minimum(index * block_size, size - block_size)
        q = lax.dynamic_update_slice_in_dim(q, jnp.zeros_like(q[..., :block_size]), start, 2)
        block = lax.dynamic_slice_in_dim(target, start, block_size, 2)
        return lax.dynamic_update_slice_in_dim(
            q, _orthonormalize_block(q, block, precision, invert), start, 2
        )

    return lax.fori_loop(0, block_count, add_block, jnp.zeros_like(target))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def compute_q_factor(target: jax.Array, precision: str) -> jax.Array:
    """Q for each square matrix, such that R has a positive diagonal. It is NaN if that fails.

    Many columns go through block Gram-Schmidt, whose work is in matrix products at `precision`.
    """
    size = target.shape[-1]
    if size <= MAX_REFLECTED_COLUMNS:
        w, v, phases = compute_reflectors(target)
        return (jnp.eye(size, dtype=target.dtype)[None] - multiply(w, adjoint(v))) * phases
    run = functools.partial(_run_gram_schmidt, target, precision)
    return lax.platform_dependent(
        cpu=lambda: run(_CPU_BLOCK_SIZE, _invert_by_elimination),
        default=lambda: run(_BLOCK_SIZE, _invert_cholesky_factor),
    )


@compute_q_factor.defjvp
def _compute_q_factor_jvp(precision: str, primals: Any, tangents: Any) -> Any:
    def compute_q(target: jax.Array) -> jax.Array:
        q, r = jnp.linalg.qr(target)
        return q * jnp.sign(jnp.diagonal(r, axis1=1, axis2=2))[:, None]

    return compute_q_factor(*primals, precision), jax.jvp(compute_q, primals, tangents)[1]
