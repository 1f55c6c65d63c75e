"""Norms and inner products of pytrees, at any scale and across devices."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from gsgd_optax.core import sharding, trees
from gsgd_optax.core.trees import Tree

AxisName = Hashable | None
_MAX_CHAIN_LENGTH = 16


def _reduce_across_shards(op: Any, local: jax.Array, axis_name: AxisName) -> jax.Array:
    """Combine one leaf's shards inside `shard_map`. A replicated leaf counts once."""
    if axis_name is None:
        return local
    names = _get_axis_names(axis_name)
    if _is_tracked(names[0]):  # Otherwise every leaf is taken to be sharded.
        names = tuple(name for name in names if name in _get_varying_axes(local))
    return op(local, names) if names else local


def _get_varying_axes(x: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def _get_axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    return axis_name if isinstance(axis_name, tuple) else (axis_name,)


def _is_tracked(name: Hashable) -> bool:
    """Whether types say what varies over an axis: not in `pmap`, nor with check_vma=False."""
    return bool(_get_varying_axes(lax.axis_index(name)))


def average_over_replicas(
    tree: Tree, reference_scalar: jax.Array, excluded_axes: AxisName = None
) -> Tree:
    """Average over each `pmap` or `shard_map` axis on whose devices `reference_scalar` is equal.

    With the gradient's norm as reference, those are the axes that the gradient was averaged over.
    Devices that each run an independent problem are not averaged.
    """
    reference_scalar = lax.stop_gradient(reference_scalar)
    for name in jax.sharding.get_abstract_mesh().manual_axes:
        if name in _get_axis_names(excluded_axes):
            continue
        if not _is_tracked(name):
            agree = lax.pmax(reference_scalar, name) == lax.pmin(reference_scalar, name)
            tree = select(agree, lax.pmean(tree, name), tree)
        elif name not in _get_varying_axes(reference_scalar):
            tree = lax.pmean(tree, name)
    return tree


def _reduce_scalars(op: Any, scalars: list[jax.Array]) -> jax.Array:
    """XLA's CPU backend copies a chain of scalar operations into the kernel of every consumer.

    With one link and one consumer for each leaf, compiling would take quadratic time.
    """
    if len(scalars) <= _MAX_CHAIN_LENGTH:
        return functools.reduce(op, scalars)
    return op.reduce(lax.optimization_barrier(jnp.stack(scalars)))  # Or XLA restores the chain.


def sum_tree(tree: Tree, axis_name: AxisName = None) -> jax.Array:
    """The sum of all elements, and of all shards along the `shard_map` axis `axis_name`."""
    sums = [
        _reduce_across_shards(lax.psum, jnp.sum(leaf), axis_name) for leaf in jax.tree.leaves(tree)
    ]
    return _reduce_scalars(jnp.add, sums) if sums else jnp.zeros([])


def dot(a: Tree, b: Tree, axis_name: AxisName = None) -> jax.Array:
    """The real inner product. Make one side a unit vector first, or it may overflow."""
    return sum_tree(jax.tree.map(lambda x, y: (x.conj() * y).real, a, b), axis_name)


def compute_max_norm(tree: Tree, axis_name: AxisName = None) -> jax.Array:
    """The largest magnitude of any element, or 0 if there is none."""
    peaks = [
        _reduce_across_shards(lax.pmax, jnp.max(jnp.abs(x), initial=0), axis_name)
        for x in jax.tree.leaves(tree)
    ]
    return _reduce_scalars(jnp.maximum, peaks) if peaks else jnp.zeros([])


def _compute_max_abs(tree: Tree, axis_name: AxisName) -> jax.Array:
    """A divisor that keeps the squares of `tree` in range."""
    info = jnp.finfo(trees.get_scalar_dtype(tree))
    return jnp.clip(compute_max_norm(lax.stop_gradient(tree), axis_name), info.tiny, info.max / 8)


def _normalize_by_max_abs(
    tree: Tree, max_abs: jax.Array, axis_name: AxisName
) -> tuple[jax.Array, Tree]:
    scaled = trees.divide(tree, max_abs)
    square = dot(scaled, scaled, axis_name)
    root = jnp.sqrt(jnp.where(square == 0, 1, square))
    return jnp.where(square == 0, 0, max_abs * root), trees.divide(scaled, root)


def normalize_tree(tree: Tree, axis_name: AxisName = None) -> tuple[jax.Array, Tree]:
    """The norm of a tree, and the tree over that norm, which is zero if the norm is."""
    return _normalize_by_max_abs(tree, _compute_max_abs(tree, axis_name), axis_name)


def _is_in_range(square: jax.Array) -> jax.Array:
    """Whether a sum of squares has not overflowed, and has lost nothing visible to underflow."""
    info = jnp.finfo(square.dtype)
    return (square > float(info.tiny) ** 0.5) & (square < float(info.max))


def compute_norm(tree: Tree, axis_name: AxisName = None, *, origin: Tree = None) -> jax.Array:
    """‖tree − origin‖ at any scale: in one pass, and in two more if its square is out of range."""

    def subtract_origin(sign: int = 1) -> Tree:
        return tree if origin is None else optax.tree.sub(*(tree, origin)[::sign])

    square = sum_tree(jax.tree.map(trees.abs_sq, subtract_origin()), axis_name)
    is_in_range = _is_in_range(square)

    def compute_scaled_norm() -> jax.Array:
        # Each pass has its own difference, since XLA would store a shared one.
        max_abs = _compute_max_abs(subtract_origin(-1), axis_name)
        return _normalize_by_max_abs(subtract_origin(), max_abs, axis_name)[0].astype(square.dtype)

    return lax.cond(
        is_in_range, lambda: jnp.sqrt(jnp.where(is_in_range, square, 1)), compute_scaled_norm
    )


def divide_safely(numerator: Any, denominator: jax.Array, otherwise: Any) -> jax.Array:
    """A quotient where the denominator is positive, with a finite derivative where it is not."""
    usable = denominator > 0
    return jnp.where(usable, numerator / jnp.where(usable, denominator, 1), otherwise)


def select(condition: jax.Array, a: Tree, b: Tree) -> Tree:
    """`a` where `condition` holds and else `b`, with the sharding of `a`."""

    def select_leaf(x: jax.Array, y: jax.Array) -> jax.Array:
        return sharding.with_auto_axes(lambda x, y, c: jnp.where(c, x, y), like=x)(x, y, condition)

    return jax.tree.map(select_leaf, a, b)
