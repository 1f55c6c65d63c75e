"""The diagonal D in the initial inverse Hessian γD, which adapts to the scale of each weight."""

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    Tree,
    abs_sq,
    compute_max_norm,
    divide_safely,
    dot,
    sum_tree,
    zeros_like,
)
from gsgd_optax.stages.quasi_newton.curvature import Secant
from gsgd_optax.stages.quasi_newton.packing import Leaves

SMALL_SIZE = 10  # With fewer weights, their initial magnitudes are taken as their units.


def init_diagonal(weights: Tree) -> Tree:
    return jax.tree.map(lambda x: x.real + 1, zeros_like(weights))


def estimate_diagonal(x: Leaves, grad: Leaves) -> Leaves:
    """D = unit², where a weight's unit is its magnitude relative to the largest.

    A weight of 0 takes the unit at which it changes the loss as much as the most influential other
    weight. A tiny weight may stand for 0, so its unit is below 1e-3 only if that one is too.
    """

    def balance_units(units: Leaves, lower: float, upper: float) -> Leaves:
        influence = compute_max_norm(jax.tree.map(jnp.multiply, units, grad))
        ratios = (divide_safely(influence, jnp.abs(g), 1) for g in grad)
        return [jnp.clip(jnp.where(influence > 0, ratio, 1), lower, upper) for ratio in ratios]

    peak = compute_max_norm(x)
    units = [divide_safely(jnp.abs(w), peak, 0) for w in x]
    units = jax.tree.map(lambda u, b: jnp.where(u == 0, b, u), units, balance_units(units, 1e-3, 1))
    floors = balance_units(units, float(jnp.finfo(peak.dtype).eps), 1e-3)
    rows = zip(x, units, floors, strict=True)
    return [(jnp.maximum(unit, floor) ** 2).astype(w.real.dtype) for w, unit, floor in rows]


def update_diagonal(diagonal: Leaves, gamma: jax.Array, secant: Secant) -> tuple[Leaves, jax.Array]:
    """Fit the diagonal D, whose largest entry is 1, and its scale γ to a new pair.

    1/D takes the diagonal of its own BFGS update. Where every sᵢyᵢ is positive, as for a diagonal
    Hessian, D also moves to |sᵢ/yᵢ|. γ is a running geometric mean of ‖s‖/‖y‖ in the metric of D,
    and 0 before the first pair.
    """
    s_squares, y_squares = (list(map(abs_sq, leaves)) for leaves in (secant.s, secant.y))
    size, info = sum(d.size for d in diagonal), jnp.finfo(gamma.dtype)

    def compute_squared_norms(diagonal: Leaves) -> tuple[jax.Array, jax.Array]:
        s_norm = sum_tree(jax.tree.map(jnp.divide, s_squares, diagonal))
        y_norm = dot(y_squares, diagonal)
        return jnp.maximum(s_norm, info.tiny), jnp.maximum(y_norm, info.tiny)

    s_norm, y_norm = compute_squared_norms(diagonal)
    exponent = secant.sign_agreement**8 / 2

    def update_leaf(d: jax.Array, s_square: jax.Array, y_square: jax.Array) -> jax.Array:
        s_share, y_share = s_square / d / s_norm, y_square * d / y_norm
        correction = jnp.exp(exponent * jnp.log((size * s_share + 1) / (size * y_share + 1)))
        return (d * correction / (jnp.maximum(1 - s_share, 1e-3) + y_share)).astype(d.dtype)

    diagonal = jax.tree.map(update_leaf, diagonal, s_squares, y_squares)
    peak = compute_max_norm(diagonal)
    diagonal = [
        jnp.maximum(d / peak, jnp.finfo(d.dtype).eps ** 2).astype(d.dtype) for d in diagonal
    ]
    new_s_norm, new_y_norm = compute_squared_norms(diagonal)
    estimate = secant.norm_ratio * jnp.sqrt(new_s_norm / new_y_norm)
    average = jnp.sqrt(estimate) * jnp.sqrt(gamma * (y_norm / new_y_norm))
    return diagonal, jnp.minimum(jnp.where(gamma > 0, average, estimate), info.max)
