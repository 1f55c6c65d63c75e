"""Rates that need the loss itself, through optax's extra arguments `value` and `value_fn`."""

from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    AxisName,
    Range,
    Scalar,
    Tree,
    average_over_replicas,
    compute_norm,
    divide_safely,
    dot,
    normalize_tree,
)
from gsgd_optax.policies.vectors import clip_learning_rate, multiply
from gsgd_optax.stages.rules import Policy


def _require_extra_arg(extra: dict[str, Any], name: str, policy: str) -> Any:
    if extra.get(name) is None:
        raise ValueError(
            f"{policy} needs {name}: call update(grads, state, params, {name}=...), or use gx.fit, "
            "which passes it."
        )
    return extra[name]


def polyak(f_min: Scalar = 0.0, *, axis_name: AxisName = None) -> Policy:
    r"""Polyak's rate: $\alpha_k = \min\big(\alpha_0,\ (f - f^*) / g^T(w \odot g)\big)$.

    It needs `value=`, the loss that the gradient came from. Under `pmap` or `shard_map` it is
    averaged over the devices that share the gradient. After a direction transform, its result
    replaces $w \odot g$, here and in `cauchy`.

    Args:
        f_min: $f^*$, the least loss. At or below it the rate is 0.
        axis_name: The `shard_map` axis over which the weights are sharded.

    Examples:
        >>> opt = gx.lr_schedule(1.0, gx.policies.polyak())
        >>> print(opt.update(4.0, opt.init(1.0), 1.0, value=2.0)[0])
        -0.5000
    """
    Range(-jnp.inf, low_open=True).constant(f_min=f_min)

    def update(k: Any, alpha0: Any, params: Tree, grad: Tree, state: Any, **extra: Any) -> Any:
        value = jnp.asarray(_require_extra_arg(extra, "value", "polyak"), alpha0.dtype)
        if extra["is_direction_transformed"]:
            direction_norm, unit = normalize_tree(extra["direction"], axis_name)
            length = jnp.sqrt(direction_norm) * jnp.sqrt(jnp.maximum(dot(grad, unit, axis_name), 0))
        else:
            length = compute_norm(multiply(jax.tree.map(jnp.sqrt, extra["w"]), grad), axis_name)
        gap = jnp.maximum(average_over_replicas(value, length) - f_min, 0)
        # The barrier stops XLA from rewriting a / b / b as a / b², which can overflow.
        quotient = jax.lax.optimization_barrier(divide_safely(gap, length, 0))
        return jnp.minimum(divide_safely(quotient, length, 0), alpha0), state

    return Policy(lambda _: (), update)


def cauchy(*, axis_name: AxisName = None) -> Policy:
    r"""The exact line search of the local quadratic: $\alpha_k = g^Tg / g^THg$.

    It needs `value_fn=`, the loss as a function of the params, for one Hessian-vector product.
    With a $w$ it searches along $d = w \odot g$, as $g^Td / d^THd$. At negative curvature it takes
    $\|d\|\,\|Hd\|$ for $d^THd$, and with no curvature it uses $\alpha_0$.

    Examples:
        >>> opt = gx.lr_schedule(1.0, gx.policies.cauchy())
        >>> print(opt.update(4.0, opt.init(1.0), 1.0, value_fn=lambda x: 2 * x**2)[0])
        -1.000
    """

    def update(k: Any, alpha0: Any, params: Tree, grad: Tree, state: Any, **extra: Any) -> Any:
        _require_extra_arg(extra, "value_fn", "cauchy")
        direction = extra["direction"]
        if not extra["is_direction_transformed"]:
            direction = multiply(extra["w"], grad)
        length, unit = normalize_tree(direction, axis_name)
        hessian_product = extra["multiply_hessian"](unit, axis_name)
        curvature = dot(unit, hessian_product, axis_name)
        curvature = jnp.where(curvature > 0, curvature, compute_norm(hessian_product, axis_name))
        slope = jax.lax.optimization_barrier(divide_safely(dot(grad, unit, axis_name), length, 0))
        fallback = clip_learning_rate(alpha0, params, direction, axis_name)
        return jnp.maximum(divide_safely(slope, curvature, fallback), 0), state

    return Policy(lambda _: (), update)


def lagged_cauchy(*, axis_name: AxisName = None) -> Policy:
    r"""The previous step's `cauchy` rate, $g_{k-1}^Tg_{k-1} / g_{k-1}^THg_{k-1}$.

    The lag breaks the zigzag of exact line searches. The first step uses its own rate.

    Examples:
        >>> opt = gx.lr_schedule(1.0, gx.policies.lagged_cauchy())
        >>> _, state = opt.update(4.0, opt.init(1.0), 1.0, value_fn=lambda x: 2 * x**2)
        >>> print(opt.update(1.0, state, 1.0, value_fn=lambda x: x**2 / 2)[0])
        -0.2500
    """
    current = cauchy(axis_name=axis_name)

    def update(k: Any, alpha0: Any, params: Tree, grad: Tree, last: Any, **extra: Any) -> Any:
        _require_extra_arg(extra, "value_fn", "lagged_cauchy")
        alpha, _ = current.update(k, alpha0, params, grad, (), **extra)
        return jnp.where(k == 0, alpha, last), alpha

    return Policy(lambda _: 0.0, update)
