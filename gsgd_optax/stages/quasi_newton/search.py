"""From an evaluated trial point to the next one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.extend import compute_max_norm, dot, normalize_tree, select
from gsgd_optax.stages.quasi_newton.bounds import Box
from gsgd_optax.stages.quasi_newton.curvature import CurvaturePairs, add_scaled
from gsgd_optax.stages.quasi_newton.diagonal import SMALL_SIZE, estimate_diagonal, update_diagonal
from gsgd_optax.stages.quasi_newton.packing import Leaves
from gsgd_optax.stages.quasi_newton.trial import (
    LOSS_ERROR_ULPS,
    REMEASURE_FAILURE_COUNT,
    Point,
    SearchState,
    Trial,
)

EQUAL_LOSS_ULPS = 16  # Losses this close are ranked by their gradients.


class Iterate(NamedTuple):
    """The stage's state, with each tree as a list of leaves."""

    base: Point
    best: Leaves
    diagonal: Leaves
    pairs: CurvaturePairs
    search: SearchState


def advance_search(
    old: Iterate, point: Point, trial: Trial, box: Box, loss_ulp: jax.Array | float
) -> tuple[Iterate, Leaves]:
    """Return the new state and the next trial point."""
    model, loss_error = trial.model, LOSS_ERROR_ULPS * loss_ulp
    best, search, is_improved = _update_best(old, point, trial, box, EQUAL_LOSS_ULPS * loss_ulp)
    t = jnp.where(trial.is_rejected, model.find_backtracking_point(), model.find_minimum())
    eps = jnp.finfo(t.dtype).eps
    is_curved = (trial.secant.sign_agreement > 10 * eps) & (trial.secant.cosine > eps**2)
    is_quadratic = is_curved & model.is_quadratic(0.1)

    # Where the loss is nearly quadratic along the step, the next step starts from the minimum with
    # an interpolated gradient. That is an exact line search at no cost in evaluations.
    is_shortened = trial.is_rejected & trial.is_finite & is_quadratic
    is_shortened &= t > jnp.where(trial.is_loss_ignored, 0.1, 0.003)
    # An interpolated loss may be too low, so a new best point replaces such a base regardless.
    is_adopted = trial.is_rejected & ~is_shortened & is_improved & search.is_base_interpolated
    is_backtracking = trial.is_rejected & ~is_shortened & ~is_adopted
    should_insert = is_shortened | (trial.is_accepted & is_curved)
    pairs = old.pairs.insert(should_insert, trial.secant)
    is_relocated = trial.is_accepted & is_quadratic & (t < 10)
    is_relocated &= pairs.is_symmetric(trial.secant, search.last_norm_ratio)
    is_relocated &= box.contains(add_scaled(old.base.x, t, trial.step))
    is_interpolated = is_shortened | is_relocated

    curvature_ratio = jnp.clip(model.compute_curvature_ratio(), 0.2, 2)
    pairs = pairs.scale_newest(jnp.where(should_insert & ~is_interpolated, curvature_ratio, 1))
    diagonal, gamma = select(
        should_insert,
        update_diagonal(old.diagonal, search.gamma, trial.secant),
        (old.diagonal, search.gamma),
    )
    if sum(leaf.size for leaf in point.x) < SMALL_SIZE:
        is_start = trial.is_restart & trial.is_finite & (gamma == 0)
        diagonal = select(is_start, estimate_diagonal(point.x, point.grad), diagonal)
    base = Point(box.snap(point.x, trial.step), point.grad, point.loss)
    base = select(is_interpolated, _interpolate(old.base, point, trial, t), base)
    base = select(is_backtracking | ~trial.is_finite, old.base, base)

    # Repeated failures cast doubt on the base, whose gradient may be interpolated and whose loss
    # may have been redefined. The best point is then evaluated again.
    failure_count = search.failure_count + jnp.where(search.is_base_interpolated, 2, 1)
    failure_count = jnp.where(trial.is_rejected & ~is_improved, failure_count, 0)
    is_above_best = ~trial.is_loss_ignored & (base.loss > search.best_loss + loss_error)
    # After a restart both are one point, though XLA may round its loss differently in two kernels.
    is_above_best &= ~trial.is_restart
    should_remeasure = is_above_best | ~(trial.is_finite | trial.is_rejected)
    should_remeasure |= failure_count >= REMEASURE_FAILURE_COUNT

    fraction = jnp.where(trial.is_finite, jnp.clip(t, 0.1, 0.7), 0.1)
    radius, minimum_norm = _update_radius(search, point, trial, t, is_curved)
    radius = jnp.where(is_shortened, trial.step_norm / 2, radius)
    radius = jnp.where(is_backtracking, fraction * trial.step_norm, radius)
    target, step_norm, is_valid = _propose_step(
        base, pairs, diagonal, gamma, box, minimum_norm, radius
    )
    target = select(is_backtracking, add_scaled(base.x, fraction, trial.step), target)
    search = search._replace(
        base_loss=base.loss,
        radius=radius,
        step_norm=jnp.where(is_backtracking, radius, step_norm),
        gamma=gamma,
        last_norm_ratio=jnp.where(should_insert, trial.secant.norm_ratio, search.last_norm_ratio),
        last_excess=trial.last_excess,
        failure_count=jnp.where(should_remeasure, REMEASURE_FAILURE_COUNT, failure_count),
        is_base_interpolated=is_interpolated | (is_backtracking & search.is_base_interpolated),
        is_loss_ignored=trial.is_loss_ignored,
    )
    pairs = pairs._replace(r_inverse=jnp.where(is_valid, pairs.r_inverse, 0))
    target = box.project(select(should_remeasure, best, target))
    return Iterate(base, best, diagonal, pairs, search), target


def _interpolate(base: Point, point: Point, trial: Trial, t: jax.Array) -> Point:
    model, grad_change = trial.model, optax.tree.sub(point.grad, base.grad)
    return Point(
        add_scaled(base.x, t, trial.step),
        add_scaled(base.grad, model.compute_gradient_fraction(t), grad_change),
        jnp.where(trial.is_loss_ignored, point.loss, base.loss)
        + trial.model_unit * model.compute_change(t)
        - trial.model_unit * jnp.where(trial.is_loss_ignored, model.compute_change(1.0), 0),
    )


def _update_best(
    old: Iterate, point: Point, trial: Trial, box: Box, loss_tolerance: jax.Array | float
) -> tuple[Leaves, SearchState, jax.Array]:
    """Keep the point of least loss. Among losses equal up to rounding, the gradient decides."""
    search = old.search
    gradient_norm = compute_max_norm(box.project_gradient(point.grad, point.x))
    is_improved = (point.loss < search.best_loss - loss_tolerance) | (
        (point.loss <= search.best_loss + loss_tolerance)
        & (gradient_norm < search.best_gradient_norm)
    )
    is_unranked = trial.is_loss_ignored | search.is_loss_ignored
    is_improved = trial.is_finite & jnp.where(is_unranked, ~trial.is_rejected, is_improved)
    is_best = is_improved | (trial.is_restart & trial.is_finite)
    is_ranked = ~is_unranked & ~trial.is_restart
    best_loss = jnp.where(is_ranked, jnp.minimum(point.loss, search.best_loss), point.loss)
    search = search._replace(
        best_loss=jnp.where(is_best, best_loss, search.best_loss),
        best_gradient_norm=jnp.where(is_best, gradient_norm, search.best_gradient_norm),
    )
    return select(is_best, point.x, old.best), search, is_improved


def _update_radius(
    search: SearchState, point: Point, trial: Trial, t: jax.Array, is_curved: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The upper and lower limits on the norm of the next step.

    The slopes alone can miss a rise of the loss, so steps start shorter and grow slower without it.
    """
    scale = jnp.maximum(normalize_tree(point.x)[0], 1)
    initial_radius, growth, flat_norm = select(
        trial.is_loss_ignored,
        (0.03 * scale, jnp.where(t > 1, 2, jnp.where(t > 0.7, 1, 0.5)), 2 * trial.step_norm),
        (0.3 * scale, jnp.where(t > 1.5, 10, jnp.where(t > 0.7, 2, 0.5)), 4 * trial.step_norm),
    )
    radius = jnp.where(trial.is_requested & (search.radius > 0), search.radius, initial_radius)
    radius = jnp.where(trial.is_accepted, jnp.maximum(radius / 2, growth * trial.step_norm), radius)
    # H learns nothing from a step that had no curvature or no effect, so the next one is longer.
    minimum_norm = jnp.where(trial.is_accepted & ~is_curved, flat_norm, 0)
    minimum_norm = jnp.where(
        trial.is_stalled, jnp.minimum(4 * search.step_norm, scale), minimum_norm
    )
    radius = jnp.minimum(jnp.maximum(radius, minimum_norm), jnp.finfo(t.dtype).max ** 0.5)
    return radius, minimum_norm


def _propose_step(
    base: Point,
    pairs: CurvaturePairs,
    diagonal: Leaves,
    gamma: jax.Array,
    box: Box,
    minimum_norm: jax.Array,
    radius: jax.Array,
) -> tuple[Leaves, jax.Array, jax.Array]:
    """Return project(base − H g) on the free variables, the step norm, and whether gᵀH g > 0."""
    gradient_norm, g = normalize_tree(box.zero_active(base.grad, base.x, base.grad))

    def take_step(
        direction: Leaves, scale: jax.Array | float
    ) -> tuple[Leaves, jax.Array, jax.Array]:
        norm, direction = normalize_tree(direction)
        norm = jnp.where(gamma > 0, norm * (scale * gradient_norm), radius)
        norm = jnp.where(gradient_norm > 0, jnp.clip(norm, minimum_norm, radius), 0)
        return box.project(add_scaled(base.x, -norm, direction)), norm, dot(direction, g)

    direction = box.zero_active(pairs.multiply(g, gamma, diagonal), base.x, base.grad)
    target, norm, cosine = take_step(direction, 1.0)
    is_valid = (cosine > 0) | (gradient_norm == 0)  # False also if rounding has made it NaN.
    # Projection can turn −H g into an ascent direction, but never the scaled gradient.
    decrease = dot(optax.tree.sub(base.x, target), g)
    is_descent = cosine > 0
    if any(box.limits):
        is_descent &= decrease > 0.1 * norm * cosine
    fallback = take_step(jax.tree.map(jnp.multiply, diagonal, g), gamma)
    target, norm = select(is_descent, (target, norm), fallback[:2])
    return target, norm, is_valid
