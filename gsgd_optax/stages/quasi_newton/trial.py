"""Evaluating the trial point: its secant, its line model, and whether it is accepted."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.extend import divide_safely, dot, normalize_tree, select, sum_tree
from gsgd_optax.stages.quasi_newton.bounds import Box
from gsgd_optax.stages.quasi_newton.curvature import Secant
from gsgd_optax.stages.quasi_newton.line_model import LineModel
from gsgd_optax.stages.quasi_newton.packing import Leaves

SUFFICIENT_DECREASE = 1e-4
REMEASURE_FAILURE_COUNT = 4
LOSS_ERROR_ULPS = 128  # The assumed rounding error of the loss.


class Point(NamedTuple):
    x: Leaves
    grad: Leaves
    loss: jax.Array


class SearchState(NamedTuple):
    """The scalars of the search. The base is the point that the trial step starts from."""

    base_loss: jax.Array
    best_loss: jax.Array
    best_gradient_norm: jax.Array
    radius: jax.Array  # The largest norm of the next step.
    step_norm: jax.Array  # That of the requested step, before rounding.
    gamma: jax.Array
    last_norm_ratio: jax.Array
    last_excess: jax.Array
    failure_count: jax.Array
    is_base_interpolated: jax.Array
    is_loss_ignored: jax.Array  # No loss was passed, or the gradient is not its derivative.


class Trial(NamedTuple):
    """The step from the base to the params. A finite trial is in exactly one of four cases."""

    step: Leaves
    step_norm: jax.Array
    secant: Secant
    model: LineModel
    model_unit: jax.Array
    is_finite: jax.Array
    is_requested: jax.Array  # False at the first step, and if the caller has replaced the params.
    is_restart: jax.Array  # The params become the base and the best point, whatever their loss.
    is_stalled: jax.Array  # The step is not a descent step, as when it was rounded to zero.
    is_rejected: jax.Array
    is_accepted: jax.Array
    is_loss_ignored: jax.Array
    last_excess: jax.Array


def evaluate_trial(
    point: Point,
    base: Point,
    search: SearchState,
    box: Box,
    has_base: jax.Array,
    loss_ulp: jax.Array | None,
) -> Trial:
    """Compare `point` with `base`. `loss_ulp` is None if no loss was passed."""
    eps = jnp.finfo(point.loss.dtype).eps
    is_finite = jnp.isfinite(point.loss + sum_tree([0 * g for g in point.grad]))
    step = optax.tree.sub(point.x, base.x)
    grad_change = optax.tree.sub(select(is_finite, point.grad, base.grad), base.grad)
    step_norm, s = normalize_tree(step)
    change_norm, y = normalize_tree(box.zero_unmoved(grad_change, step))
    cosine, descent_rate = dot(s, y), -dot(base.grad, s)
    products = [jnp.abs((a.conj() * b).real) for a, b in zip(s, y, strict=True)]
    sign_agreement = divide_safely(cosine, sum_tree(products), 0)
    secant = Secant(s, y, cosine, divide_safely(step_norm, change_norm, 0), sign_agreement)

    # A longer step than requested means that the caller has replaced the params.
    rounding_error = 4 * eps * (normalize_tree(point.x)[0] + search.radius)
    is_requested = has_base & (step_norm <= 2 * search.step_norm + rounding_error)
    is_restart = ~is_requested | (search.failure_count >= REMEASURE_FAILURE_COUNT)
    is_stalled = ~is_restart & is_finite & ~(descent_rate > 0)
    is_line_step = ~is_restart & ~is_stalled

    model_unit = descent_rate * step_norm
    curvature = divide_safely(change_norm * secant.cosine, descent_rate, 0)
    curvature = jnp.clip(curvature, -1e15, 1e15)
    excess, is_loss_ignored = jnp.zeros_like(curvature), jnp.asarray(True)
    last_excess = search.last_excess
    if loss_ulp is not None:
        loss_change = jnp.where(is_finite, point.loss - base.loss, 0)
        excess = divide_safely(loss_change, model_unit, 0) + 1 - curvature / 2
        excess = jnp.clip(excess, -1e15, 1e15)
        is_resolved = jnp.abs(excess) * model_unit > LOSS_ERROR_ULPS * loss_ulp
        is_measured = is_line_step & is_finite
        is_loss_ignored, last_excess = _check_loss(
            search, LineModel(curvature, excess), is_measured, is_resolved
        )
        excess = jnp.where(is_resolved & ~is_loss_ignored & ~search.is_loss_ignored, excess, 0)

    model = LineModel(curvature, excess)
    is_accepted = is_line_step & is_finite & (model.compute_change(1.0) <= -SUFFICIENT_DECREASE)
    return Trial(
        step=step,
        step_norm=step_norm,
        secant=secant,
        model=model,
        model_unit=model_unit,
        is_finite=is_finite,
        is_requested=is_requested,
        is_restart=is_restart,
        is_stalled=is_stalled,
        is_rejected=is_line_step & ~is_accepted,
        is_accepted=is_accepted,
        is_loss_ignored=is_loss_ignored,
        last_excess=last_excess,
    )


def _check_loss(
    search: SearchState, model: LineModel, is_measured: jax.Array, is_resolved: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return whether the loss contradicts the gradient, and the excess to compare the next with.

    Weight decay earlier in the chain, for example, changes the gradient and not the loss. The
    excess is then the same for two short steps. That of a smooth loss is proportional to the
    squared step norm, and that of a jump or of noise to its inverse.
    """
    is_unexplained = is_resolved & (jnp.abs(model.curvature) < 0.1) & (jnp.abs(model.excess) > 0.5)
    is_repeated = jnp.abs(model.excess - search.last_excess) < 0.05 * jnp.abs(model.excess)
    is_consistent = jnp.abs(model.excess) < 0.02
    is_ignored = (search.is_loss_ignored & ~is_consistent) | (is_unexplained & is_repeated)
    return (
        jnp.where(is_measured, is_ignored, search.is_loss_ignored),
        jnp.where(is_measured, jnp.where(is_unexplained, model.excess, 0), search.last_excess),
    )
