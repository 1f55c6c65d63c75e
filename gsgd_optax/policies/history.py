"""Learning rates from the run so far: its length, its gradients and the distance covered."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    AxisName,
    Scalar,
    Tree,
    check_count,
    check_fraction,
    check_nonnegative,
    check_positive,
    compute_norm,
    divide_safely,
    zeros_like,
)
from gsgd_optax.policies.vectors import clip_learning_rate, compare_vectors, overwrite
from gsgd_optax.stages.rules import Policy


def step_decay(factor: Scalar, every: int) -> Callable[..., jax.Array]:
    r"""Scale the rate by `factor` each `every` steps: $\alpha_0\,\tau^{\lfloor k/S\rfloor}$.

    Examples:
        >>> print(gx.policies.step_decay(0.5, every=10)(25.0, 1.0, None, None))
        0.25
    """
    check_fraction.constant(factor=factor)
    check_count(every=every)

    def policy(k: Any, alpha0: Any, params: Tree, grad: Tree) -> jax.Array:
        return alpha0 * factor ** (k // every)

    return policy


def hypergradient(rate: Scalar, *, axis_name: AxisName = None) -> Policy:
    r"""Gradient descent on the rate itself (Baydin et al. 2018), from $\alpha_0$.

    $$\alpha_k = \max\big(0,\ \alpha_{k-1} + \eta\,\langle g_k, (w \odot m)_{k-1} \rangle\big)$$

    `rate` is $\eta$.

    Examples:
        >>> opt = gx.lr_schedule(0.1, gx.policies.hypergradient(0.01))
        >>> _, state = opt.update(2.0, opt.init(0.0), 0.0)
        >>> print(opt.update(1.0, state, 0.0)[0])
        -0.1200
    """
    check_nonnegative.constant(rate=rate)

    def update(k: Any, alpha0: Any, params: Tree, grad: Tree, state: Any, **extra: Any) -> Any:
        last_alpha, last_direction = state
        direction = extra["direction"]
        grad_norm, direction_norm, cos = compare_vectors(grad, last_direction, axis_name)
        alpha = last_alpha + rate * direction_norm * (grad_norm * cos)
        alpha = jnp.clip(jnp.where(k == 0, alpha0, alpha), 0, jnp.finfo(alpha0.dtype).max)
        alpha = clip_learning_rate(alpha, params, direction, axis_name)
        return alpha, (alpha, overwrite(last_direction, direction, alpha))

    return Policy(lambda params: (0.0, zeros_like(params)), update)


def adagrad_norm(eps: Scalar = 0.0, *, axis_name: AxisName = None) -> Policy:
    r"""AdaGrad-Norm (Ward et al. 2019): $\alpha_0 / \sqrt{\varepsilon + \sum_{i\le k} \|g_i\|^2}$.

    Examples:
        >>> opt = gx.lr_schedule(1.0, gx.policies.adagrad_norm())
        >>> _, state = opt.update(4.0, opt.init(0.0), 0.0)
        >>> print(opt.update(3.0, state, 0.0)[0])
        -0.6000
    """
    check_nonnegative.constant(eps=eps)

    def update(k: Any, alpha0: Any, params: Tree, grad: Tree, root: Any, **_: Any) -> Any:
        root = jnp.hypot(root, compute_norm(grad, axis_name))
        return divide_safely(alpha0, jnp.hypot(root, eps**0.5), 0), root

    return Policy(lambda _: 0.0, update)


def dog(first_move: Scalar = 1e-6, *, axis_name: AxisName = None) -> Policy:
    r"""Distance over gradients (Ivgi et al. 2023). Use it with $\alpha_0 = 1$.

    $$\alpha_k = \alpha_0 \max_{i \le k} \|W_i - W_0\| \Big/ \sqrt{\sum_{i \le k} \|g_i\|^2}$$

    The distance starts at `first_move` times $1 + \|W_0\|$.

    Examples:
        >>> opt = gx.lr_schedule(1.0, gx.policies.dog(first_move=0.01))
        >>> print(opt.update(4.0, opt.init(1.0), 1.0)[0])
        -0.0200
    """
    check_positive.constant(first_move=first_move)
    adagrad = adagrad_norm(axis_name=axis_name)

    def update(k: Any, alpha0: Any, params: Tree, grad: Tree, state: Any, **_: Any) -> Any:
        origin, max_distance, root = state
        origin, max_distance = jax.lax.cond(
            k == 0,
            lambda: (
                jax.tree.map(jnp.add, origin, params),  # It starts at zero. A sum is in place.
                (first_move * (1 + compute_norm(params, axis_name))).astype(k.dtype),
            ),
            lambda: (origin, max_distance),
        )
        max_distance = jnp.maximum(max_distance, compute_norm(params, axis_name, origin=origin))
        alpha, root = adagrad.update(k, alpha0 * max_distance, params, grad, root)
        return alpha, (origin, max_distance, root)

    return Policy(lambda params: (zeros_like(params), 0.0, 0.0), update)
