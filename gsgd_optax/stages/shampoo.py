"""Shampoo's preconditioner, on the blocks of each matrix."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    Range,
    Scalar,
    ScalarOrSchedule,
    Transformation,
    abs_sq,
    check_count,
    check_decay,
    divide_safely,
    injectable,
    make_matrix_stage,
)
from gsgd_optax.stages.linalg.products import adjoint, multiply, scale_to_unit_max
from gsgd_optax.stages.linalg.roots import compute_inverse_root
from gsgd_optax.stages.squaring import clip_for_squaring, sqrt

_WARMUP_STEP_COUNT = 10


class KroneckerFactors(NamedTuple):
    """L, R and their inverse roots, each of shape (count, row blocks, column blocks, n, n)."""

    left: jax.Array
    right: jax.Array
    left_root: jax.Array
    right_root: jax.Array


def _split_blocks(x: jax.Array, max_size: int) -> jax.Array:
    """The fewest equal blocks of each matrix, with zeros after the last row and column."""
    counts = [-(-length // max_size) for length in x.shape[1:]]
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % counts[0]), (0, -x.shape[2] % counts[1])])
    return x.reshape(len(x), counts[0], x.shape[1] // counts[0], counts[1], -1).swapaxes(2, 3)


def _merge_blocks(blocks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    x = blocks.swapaxes(2, 3).reshape(len(blocks), blocks.shape[1] * blocks.shape[3], -1)
    return x[:, : shape[1], : shape[2]]


def _match_norm(x: jax.Array, template: jax.Array) -> jax.Array:
    """Each block of `x`, scaled to the Frobenius norm that it has in `template`."""
    (x, _), (template, unit) = scale_to_unit_max(x), scale_to_unit_max(template)
    squares = (abs_sq(y).sum((-2, -1), keepdims=True) for y in (template, x))
    return x * (unit * sqrt(divide_safely(next(squares), next(squares), 0))).astype(x.dtype)


@injectable(static=["eps", "root", "block_size", "refresh_interval"])
def shampoo_direction(
    decay: ScalarOrSchedule = 0.95,
    eps: float = 1e-6,
    *,
    root: int = 2,
    kl: bool = False,
    block_size: int = 1024,
    refresh_interval: int = 10,
    roles: Any = None,
) -> Transformation:
    r"""Precondition $m$ on both sides of each block of a matrix, as Shampoo does.

    $$L \leftarrow \gamma L + GG^T, \qquad R \leftarrow \gamma R + G^TG, \qquad
      D \leftarrow c\,\hat L^{-1/p}\,m\,\hat R^{-1/p}, \qquad
      \hat L = L + \varepsilon\,\|L\|_F\,I$$

    $c$ keeps the norm of each block of $D$, so the step size is grafted from the stages before this
    one. Embeddings, heads and vectors keep their direction.

    Args:
        decay: $\gamma$.
        eps: $\varepsilon$. Under $10^{-6}$, rounding in float32 may prevent a refresh.
        root: $p$, which is 4 in Gupta et al. (2018), or 2.
        kl: Whether $L$ takes $G\hat R^{-1/2}$ for $G$, and $R$ takes $\hat L^{-1/2}G$, as in
            KL-Shampoo (Lin et al. 2025). Both are scaled to the norm of $G$. It needs `root=2`.
        block_size: A longer side is cut into the fewest equal blocks of at most this size.
        refresh_interval: The steps between two computations of the roots, after the first 10.
        roles: Overrides of the inferred roles, as in `describe_params`.

    Examples:
        >>> stages = gx.ema_first_moment(0.0), gx.shampoo_direction(root=4), gx.lr_schedule(1.0)
        >>> opt, grad = optax.chain(*stages), jnp.diag(jnp.array([7.0, -1.0]))
        >>> print(jnp.diag(opt.update(grad, opt.init(grad))[0]))
        [-5.000 5.000]
    """
    check_decay(decay=decay)
    Range(1e-30).constant(eps=eps)
    check_count(block_size=block_size, refresh_interval=refresh_interval)
    if root not in ((2,) if kl else (2, 4)):
        raise ValueError(f"root must be 2, or 4 with kl=False, got root={root!r} and kl={kl}")

    def init_factors(weights: jax.Array) -> KroneckerFactors:
        *batch_shape, rows, columns = _split_blocks(weights, block_size).shape
        roots = [
            jnp.tile(jnp.eye(n, dtype=weights.dtype), (*batch_shape, 1, 1)) for n in (rows, columns)
        ]
        return KroneckerFactors(*map(jnp.zeros_like, roots), *roots)

    def refresh_root(factor: jax.Array, old: jax.Array) -> jax.Array:
        new = compute_inverse_root(factor, root, float(eps))
        return jnp.where(jnp.isfinite(new).all((-2, -1), keepdims=True), new, old)

    def update_stack(
        d: jax.Array, old: KroneckerFactors, g: jax.Array, m: jax.Array, count: Any, decay: Scalar
    ) -> tuple[jax.Array, KroneckerFactors]:
        g, unit = scale_to_unit_max(_split_blocks(g.astype(old.left.dtype), block_size))
        g *= clip_for_squaring(unit, 2.0**-16).astype(g.dtype)  # L and R must stay finite.
        x = _match_norm(multiply(g, old.right_root), g) if kl else g
        y = _match_norm(multiply(old.left_root, g), g) if kl else g
        gamma = jnp.asarray(decay, g.dtype)
        left = gamma * old.left + multiply(x, adjoint(x))
        right = gamma * old.right + multiply(adjoint(y), y)
        left_root, right_root = jax.lax.cond(
            (count < _WARMUP_STEP_COUNT) | (count % refresh_interval == 0),
            lambda: (refresh_root(left, old.left_root), refresh_root(right, old.right_root)),
            lambda: (old.left_root, old.right_root),
        )
        m = scale_to_unit_max(_split_blocks(m.astype(g.dtype), block_size))[0]
        blocks = _match_norm(
            multiply(multiply(left_root, m), right_root), _split_blocks(d, block_size)
        )
        return _merge_blocks(blocks, d.shape), KroneckerFactors(left, right, left_root, right_root)

    return make_matrix_stage(
        "shampoo_direction",
        update_stack,
        init_factors,
        inputs=["g", "m", "count"],
        hyperparameters={"decay": decay},
        roles=roles,
    )
