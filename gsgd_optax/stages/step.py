"""The step from its terms: −α·direction + β·s, with weight decay, a prox and lookahead."""

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    Scalar,
    StateAccessor,
    Tree,
    UpdateContext,
    is_zero,
    tree_math,
    trees,
)
from gsgd_optax.stages.regularization import add_weight_decay, get_decay_rates

tree_map = jax.tree.map


def compute_step(
    alpha: Scalar, direction: Tree, context: UpdateContext, state: StateAccessor
) -> Tree:
    """What the caller adds to its params."""
    if context.quadratic_decay is not None:
        direction = context.quadratic_decay(direction, alpha, state.count)
    decay, heavy_ball = context.weight_decay, context.heavy_ball
    if decay is None:
        return _combine_terms(alpha, direction, None, context)
    rate = state.get_hyperparameter(decay.rate)
    if decay.scale_by_learning_rate:
        return _combine_terms(alpha, direction, get_decay_rates(rate, decay.mask), context)
    if context.prox is not None or (heavy_ball is not None and heavy_ball.is_at_lookahead):
        raise ValueError(
            "decoupled_weight_decay with scale_by_learning_rate=False changes the finished step, "
            "which proximal and at_lookahead do not allow: pass scale_by_learning_rate=True."
        )
    step = _combine_terms(alpha, direction, None, context)
    return add_weight_decay(step, get_decay_rates(-rate, decay.mask), context.params)


def _combine_terms(alpha: Scalar, direction: Tree, rates: Tree, context: UpdateContext) -> Tree:
    heavy_ball, params, grad = context.heavy_ball, context.params, context.g
    decayed = direction if rates is None else add_weight_decay(direction, rates, params)
    step = descent = tree_map(lambda d: -alpha * d, decayed)
    if heavy_ball is not None:
        step = tree_map(lambda d, s: d + heavy_ball.beta * s, descent, heavy_ball.last_step)
    if context.prox is not None:
        new_params = tree_map(jnp.add, params, step)
        prox_params = context.prox(new_params, alpha)
        step = tree_math.subtract(prox_params, params)
        inverse = 1 / jnp.where(alpha == 0, jnp.inf, alpha)
        grad = tree_map(lambda g, a, b: g + (a - b) * inverse, grad, new_params, prox_params)
    if heavy_ball is None:
        return step

    stored, c = heavy_ball.store_step(step, grad)
    if not heavy_ball.is_at_lookahead:
        return stored if context.prox is None else step

    # The caller holds y_k = W_k + c_k·s_k, and the update leads to y_{k+1}. The rearrangements
    # below avoid reading s_k after s_{k+1}, for which XLA would copy s_k.
    if context.prox is not None:
        point = get_gradient_point(context, "lookahead_point")
        return tree_map(lambda w, s, y: w + c * s - y, prox_params, stored, point)
    if (ratio := heavy_ball.lookahead_ratio) is not None and rates is None:
        # c·s_k is ratio·β·s_k, and β·s_k is the new step less the descent.
        return tree_map(lambda d, s: ratio * d + (1 + c - ratio) * s, descent, stored)
    if not heavy_ball.is_lookahead_beta:
        return tree_map(
            lambda d, s, old: d + c * s - old, step, stored, heavy_ball.compute_offset()
        )
    if rates is not None:

        def solve_descent(d: jax.Array, rate: Scalar, y: jax.Array, s: jax.Array) -> jax.Array:
            # W_k = y_k − s_{k+1} + descent, solved for the descent.
            if is_zero(rate):
                return -alpha * d
            return -alpha / (1 + alpha * rate) * (d + rate * (y - s))

        point = get_gradient_point(context, "lookahead_point")
        descent = tree_map(solve_descent, direction, rates, point, stored)
    return tree_map(lambda d, s: d + c * s, descent, stored)  # With c_k = β_k, s_k cancels.


def get_gradient_point(context: UpdateContext, keyword: str) -> Tree:
    """The extra argument `keyword` at this chain's leaves, or else the caller's own params."""
    if context.extra_args.get(keyword) is not None:
        # A partition hides the other groups' params, but passes extra arguments unmasked.
        point = trees.index_by_path(context.extra_args[keyword])
        return jax.tree.map_with_path(
            lambda keys, p: trees.cast(point[trees.get_path(keys)], p.dtype), context.params
        )
    if context.heavy_ball is not None and context.heavy_ball.is_at_lookahead:
        return tree_map(jnp.add, context.params, context.heavy_ball.compute_offset())
    return context.params
