"""Squares and square roots that stay finite."""

import functools

import jax
import jax.numpy as jnp

from gsgd_optax.extend import Scalar, Tree, UpdateContext, abs_sq, is_zero, map_leaves


@functools.partial(jax.jit, static_argnums=1, inline=True)
def clip_for_squaring(x: jax.Array, fraction: float) -> jax.Array:
    """Clip to `fraction` of the largest value that can be squared. Infinity becomes NaN."""
    if jnp.iscomplexobj(x):
        return jax.lax.complex(*(clip_for_squaring(part, fraction) for part in (x.real, x.imag)))
    largest = jnp.finfo(x.dtype).max ** 0.5 * fraction  # A NumPy scalar of that dtype.
    # 0·inf is NaN. With a select, or with the clamp first, XLA stores the result on CPU.
    return jax.lax.clamp(-largest, x + 0 * x, largest)


def clip_terms_for_squaring(context: UpdateContext) -> UpdateContext:
    """Clip g, since an overflow in v would freeze its weight, and m, to stay in proportion to √v.

    m has half the limit of g, so that g − m is not zero where both are clipped.
    """
    g = jax.tree.map(lambda x: clip_for_squaring(x, 0.25), context.g)
    m, mean = jax.tree.map(lambda x: clip_for_squaring(x, 0.125), (context.m, context.mean))
    return context.replace(g=g, m=m, mean=mean)


def square(tree: Tree) -> Tree:
    """|x|² at every leaf."""
    return map_leaves(abs_sq, tree)


@jax.custom_jvp
def _sqrt(x: jax.Array) -> jax.Array:
    """A root whose slope at 0 is 0. v is 0 only where m is, so that is the true derivative."""
    return jnp.sqrt(x)


_sqrt.defjvps(
    lambda dx, _, x: dx * jnp.where(x > 0, 0.5 * jax.lax.rsqrt(jnp.where(x > 0, x, 1)), 0)
)
sqrt = jax.jit(_sqrt, inline=True)


def invert_root(v: jax.Array, inside: Scalar, outside: Scalar) -> jax.Array:
    """1 / (√(v + inside) + outside), and 0 where that would divide by zero."""
    v = v if is_zero(inside) else v + inside
    tiny = float(jnp.finfo(v.dtype).tiny)
    if not any(isinstance(eps, float) and eps >= tiny for eps in (inside, outside)):
        is_singular = (v == 0) & (outside < tiny)
        return jnp.where(is_singular, 0, 1 / jnp.where(is_singular, 1, sqrt(v) + outside))
    return jax.lax.rsqrt(v) if is_zero(outside) else 1 / (sqrt(v) + outside)
