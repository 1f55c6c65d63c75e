"""The step from its terms: −α·direction + β·s, with the stages' rules and lookahead.

The rules run in three phases: "descent" before β·s is added, "map" after that, and "finished" once
`heavy_ball` has stored the step.
"""

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.extend import Scalar, Step, Tree, UpdateContext

tree_map = jax.tree.map


def compute_step(alpha: Scalar, direction: Tree, context: UpdateContext, k: jax.Array) -> Tree:
    """What the caller adds to its params."""
    heavy_ball, params, grad = context.heavy_ball, context.params, context.g
    stage_names = {rule.phase: rule.stage_name for rule in context.step_rules}
    is_mapped, is_at_lookahead = "map" in stage_names, heavy_ball and heavy_ball.is_at_lookahead
    if "finished" in stage_names and (is_mapped or is_at_lookahead):
        raise ValueError(
            f"{stage_names['finished']} changes the finished step, which "
            f"{stage_names.get('map', 'at_lookahead')} does not allow: pass "
            "scale_by_learning_rate=True to a weight decay, or has_momentum=True to add_step_term."
        )

    def apply_rules(phase: str, step: Tree, weights: Tree = params) -> Tree:
        for rule in context.step_rules:
            if rule.phase == phase:
                step = rule.function(Step(alpha, weights, direction, step, k, context))
        return step

    gradient_step = tree_map(lambda d: -alpha * d, direction)
    descent = apply_rules("descent", gradient_step)
    if heavy_ball is None:
        return apply_rules("finished", apply_rules("map", descent))
    unmapped = tree_map(lambda d, s: d + heavy_ball.beta * s, descent, heavy_ball.last_step)
    step = apply_rules("map", unmapped)
    if is_mapped:  # The gradient mapping, which is exactly g where the new weight is unchanged.
        inverse, origin = 1 / jnp.where(alpha == 0, jnp.inf, alpha), context.require("params")
        grad = tree_map(
            lambda g, w, a, b: g + ((w + a) - (w + b)) * inverse, grad, origin, unmapped, step
        )
    stored, c = heavy_ball.store_step(step, grad)
    if not is_at_lookahead:
        return apply_rules("finished", step if is_mapped else stored)

    # The caller holds y_k = W_k + c_k·s_k, and the update leads to y_{k+1}. The rearrangements
    # below avoid reading s_k after s_{k+1}, for which XLA would copy s_k.
    if is_mapped:
        point = context.get_point("lookahead_point")
        return tree_map(lambda w, d, s, y: w + d + c * s - y, params, step, stored, point)
    if (ratio := heavy_ball.lookahead_ratio) is not None:
        # c·s_k is ratio·β·s_k, and β·s_k is the new step less the descent.
        return tree_map(lambda d, s: ratio * d + (1 + c - ratio) * s, descent, stored)
    if not heavy_ball.is_lookahead_beta:
        offset = heavy_ball.compute_offset()
        return tree_map(lambda d, s, old: d + c * s - old, step, stored, offset)
    if {rule.stage_name for rule in context.step_rules} == {"decoupled_weight_decay"}:
        # The terms are linear in W_k = y_k − s_{k+1} + descent, which is solved for the descent.
        point = tree_map(jnp.subtract, context.get_point("lookahead_point"), stored)
        slopes = apply_rules("descent", *(optax.tree.full_like(params, x) for x in (0, 1)))
        descent = apply_rules("descent", gradient_step, point)
        descent = tree_map(lambda d, slope: d / (1 - slope), descent, slopes)
    return tree_map(lambda d, s: d + c * s, descent, stored)  # With c_k = β_k, s_k cancels.
