"""The operations on whole trees that several policies share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.extend import AxisName, Tree, compute_norm, divide_safely, dot, select


def compare_vectors(
    a: Tree, b: Tree, axis_name: AxisName = None, *, origins: tuple[Tree, Tree] = (None, None)
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The norms of a − origins[0] and b − origins[1], and their cosine, at any scale."""
    pairs = list(zip((a, b), origins, strict=True))
    a_norm, b_norm = (compute_norm(x, axis_name, origin=origin) for x, origin in pairs)

    # The reversed differences have the same product. XLA would store a shared difference.
    a, b = (x if origin is None else optax.tree.sub(origin, x) for x, origin in pairs)
    product = dot(optax.tree.scale(divide_safely(1, a_norm, 0), a), b, axis_name)
    return a_norm, b_norm, divide_safely(product, b_norm, 0)


def clip_learning_rate(
    alpha: jax.Array, params: Tree, direction: Tree, axis_name: AxisName
) -> jax.Array:
    """Cut `alpha` to a step of the weights' norm if its step is over 10,000 times that norm."""
    unit_rate = divide_safely(
        jnp.maximum(compute_norm(params, axis_name), 1),
        compute_norm(direction, axis_name),
        jnp.inf,
    )
    return jnp.where(alpha > 1e4 * unit_rate, unit_rate, alpha)


def compute_if(condition: jax.Array, compute: Callable[[], jax.Array], otherwise: Any) -> jax.Array:
    """`jnp.where(condition, compute(), otherwise)`, which calls `compute` only if it is needed."""
    # In `shard_map`, both branches must vary over the same axes.
    zero = jnp.zeros_like(jax.eval_shape(compute))
    return jnp.where(condition, jax.lax.cond(condition, compute, lambda: zero), otherwise)


def multiply(a: Tree, b: Tree) -> Tree:
    return jax.tree.map(jnp.multiply, a, b)


def overwrite(old: Tree, new: Tree, magnitude: jax.Array) -> Tree:
    """`new`, made to wait for a scalar that is never negative and was computed from `old`.

    XLA can then write it into the buffers of `old`, which it would otherwise copy first.
    """
    return select(magnitude < 0, old, new)
