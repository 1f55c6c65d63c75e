"""Learning rates from an estimate of the distance to the solution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.extend import (
    AxisName,
    Scalar,
    ScalarOrSchedule,
    Tree,
    check_decay,
    check_nonnegative,
    check_positive,
    divide_safely,
    dot,
    evaluate_schedule,
    normalize_tree,
    require_whole_arrays,
    select,
    sum_tree,
    zeros_like,
)
from gsgd_optax.policies.sampling import subsample_tree
from gsgd_optax.policies.vectors import multiply
from gsgd_optax.stages.rules import Policy

MIN_ESTIMATE = 1e-6
_STEADY_COSINE, _STEADY_GROWTH = 0.99, 1.05
_PERSISTENT_COSINE, _PERSISTENT_DISTANCE, _MAX_BOUND_MULTIPLE = 0.2, 0.1, 8


class BoundedProdigyState(NamedTuple):
    """`r` and `s` are stored divided by d². `last_estimate` is d, or 0 before the first step."""

    last_estimate: Any
    distance: Any
    r: Any
    s: Any
    origin: Any


def prodigy(
    gain: Scalar = 1.0,
    *,
    start: Scalar = 0.0,
    decay: Scalar = 0.9995,
    sampled: bool = False,
    axis_name: AxisName = None,
) -> Policy:
    r"""Prodigy's estimate $d$ (Mishchenko and Defazio 2023), for a step of about 1 a coordinate.

    The rate is $\alpha_k = d\,\alpha_0$, so $\alpha_0$ is a schedule that peaks at 1.

    $$r \leftarrow \gamma r + \alpha_0 d^2 \langle g, W_0 - W_k \rangle, \quad
      s \leftarrow \gamma s + \alpha_0 d^2 g, \quad d \leftarrow \max(d,\ c\,r / \|s\|_1)$$

    Args:
        gain: $c$.
        start: The first $d$, relative to the root mean square of $W_0$. It is at least $10^{-6}$.
        decay: $\gamma$.
        sampled: Estimate the sums from a grid of at most 4096 coordinates of each array, in place
            of keeping $W_0$ and $s$ whole.
        axis_name: The `shard_map` axis over which the weights are sharded.

    Examples:
        >>> opt = gx.adam(1.0, policy=gx.policies.prodigy())
        >>> run = gx.fit(lambda x, _: (x - 100) ** 2, jnp.zeros(()), jnp.ones(1), opt, epochs=300)
        >>> print(run.params)
        100.0
    """
    check_positive.constant(gain=gain)
    check_nonnegative.constant(start=start)
    check_decay.constant(decay=decay)
    if sampled and axis_name is not None:
        raise ValueError(f"sampled=True cannot sum over axis_name={axis_name!r}: drop one of them.")

    def select_entries(tree: Tree, weighted: bool = False) -> Tree:
        return subsample_tree(tree, weighted) if sampled else tree

    def init(params: Tree) -> Any:
        return (
            0.0,
            0.0,
            zeros_like(select_entries(params)),
            zeros_like(select_entries(params)),
        )

    def update(k: Any, alpha0: Any, params: Tree, grad: Tree, state: Any, **extra: Any) -> Any:
        d, r, s, origin = state
        g, point = select_entries(grad, weighted=True), select_entries(params)
        origin = select(k == 0, point, origin)
        entry_weights = select_entries(
            jax.tree.map(lambda x: jnp.ones_like(x.real), params), weighted=True
        )
        square = divide_safely(
            dot(multiply(entry_weights, point), point, axis_name),
            sum_tree(entry_weights, axis_name),
            0,
        )
        d = jnp.where(k == 0, jnp.sqrt(jnp.maximum(start**2 * square, MIN_ESTIMATE**2)), d)
        # r and s are kept divided by d², which leaves their ratio alone and keeps them in range.
        r = r + alpha0 * dot(g, optax.tree.sub(origin, point), axis_name)
        s = jax.tree.map(lambda s, g: s + alpha0 * g, s, g)
        new_estimate = jnp.maximum(
            d, gain * divide_safely(r, sum_tree(jax.tree.map(jnp.abs, s), axis_name), 0)
        )
        retention = decay * (d / new_estimate) ** 2
        return alpha0 * new_estimate, (
            new_estimate,
            retention * r,
            jax.tree.map(lambda s: retention * s, s),
            origin,
        )

    return Policy(init, update)


def bounded_prodigy(
    bound: ScalarOrSchedule,
    gain: Scalar = 4.0,
    *,
    start: ScalarOrSchedule = 1e-3,
    decay: Scalar = 0.9995,
    bound_factor: Callable[[Tree], float] = lambda _: 1.0,
) -> Policy:
    r"""Prodigy's estimate in the units of `scale_by_initial_rms`, with an upper bound $b$.

    $$D \leftarrow \max(D,\ r / \|c \odot s\|_1), \qquad
      d \leftarrow \min\big(\max(d_0,\ \kappa D),\ \max(b,\ (3D - 8)\,b,\ \min(f d,\ 8b))\big),
      \qquad \alpha_k = d\,\alpha_0$$

    $r$ and $s$ are `prodigy`'s, from a sample of each leaf. Each gradient is scaled to a norm of 1,
    and the sums decay by a further $(k + 1) / (k + 4)$, so that the first steps do not hold the
    estimate down. $c$ is the leaf's scale, or 1. Noisy steps keep the distance $D$ under three
    times that scale. Beyond it the solution is distant, and the bound rises. It also rises, by
    $f = 1.3$ a step, while $D > 0.1$ and the gradient's cosine with $s$ exceeds 0.2: the weights
    have then moved far, and not far enough. Otherwise $f = 0.8$ takes it back.

    A preconditioned step moves little along a gradient of low rank, and so hardly raises $r$. While
    the gradient's cosine with $s$ exceeds 0.99, the step is too short all the same, and $D$ is
    raised so that $d$ grows by at least 5% a step.

    Args:
        bound: $b$.
        gain: $\kappa$.
        start: $d_0$.
        decay: As in `prodigy`.
        bound_factor: A function from the weights, of which it reads the shapes, to a factor on $b$.

    Examples:
        >>> opt = gx.adam(1.0, policy=gx.policies.bounded_prodigy(0.01))
        >>> run = gx.fit(lambda x, _: (x - 2) ** 2, jnp.ones(()), jnp.ones(1), opt, epochs=30)
        >>> print(run.history["learning_rate"].max())
        0.0800
    """
    check_positive(bound=bound, start=start)
    check_positive.constant(gain=gain)
    check_decay.constant(decay=decay)

    def init(params: Tree) -> BoundedProdigyState:
        sample = jax.eval_shape(lambda tree: subsample_tree(tree, proportional=True), params)
        zeros = jnp.zeros(sample.shape, sample.dtype)
        return BoundedProdigyState(0.0, 0.0, 0.0, zeros, zeros)

    def update(k: Any, alpha0: Any, params: Tree, grad: Tree, state: Any, **extra: Any) -> Any:
        require_whole_arrays("bounded_prodigy", grad)
        _, g = normalize_tree(subsample_tree(grad, weighted=True, proportional=True))
        point = subsample_tree(params, proportional=True)
        point = jnp.where(jnp.isfinite(point), point, 0)  # Such as an attention mask of -inf.
        c: Scalar = 1.0
        if (scales := extra["leaf_scales"]) is not None:
            scales = jax.tree.map(lambda c, x: jnp.broadcast_to(c, x.shape), scales, params)
            c = subsample_tree(scales, proportional=True)
        origin = jnp.where(state.last_estimate == 0, point, state.origin)
        r, s = state.r + alpha0 * dot(g, origin - point), state.s + alpha0 * g
        distance = jnp.maximum(state.distance, divide_safely(r, jnp.sum(c * jnp.abs(s)), 0))

        b, kappa, d0, gamma = (
            jnp.asarray(evaluate_schedule(x, k), alpha0.dtype) for x in (bound, gain, start, decay)
        )
        cosine = divide_safely(dot(g, state.s), jnp.linalg.norm(state.s), 0)
        is_steady = cosine > _STEADY_COSINE
        steady_distance = jnp.where(is_steady, _STEADY_GROWTH * state.last_estimate / kappa, 0)
        distance = jnp.maximum(distance, steady_distance)
        b *= bound_factor(params)
        is_persistent = (cosine > _PERSISTENT_COSINE) & (distance > _PERSISTENT_DISTANCE)
        trend = jnp.where(is_persistent, 1.3, 0.8) * state.last_estimate
        limit = jnp.maximum(jnp.clip(trend, b, _MAX_BOUND_MULTIPLE * b), b * (3 * distance - 8))
        d = jnp.minimum(jnp.maximum(d0, kappa * distance), limit)
        retention = gamma * (k + 1) / (k + 4) * (jnp.maximum(state.last_estimate, d0) / d) ** 2
        return alpha0 * d, BoundedProdigyState(d, distance, retention * r, retention * s, origin)

    return Policy(init, update)
