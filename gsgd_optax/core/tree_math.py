"""Norms and inner products of pytrees, at any scale and across devices."""

import functools
import itertools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gsgd_optax.core import sharding, trees
from gsgd_optax.core.trees import Tree

AxisName = Hashable | None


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


def sum_tree(tree: Tree, axis_name: AxisName = None) -> jax.Array:
    sums = [
        _reduce_across_shards(lax.psum, jnp.sum(leaf), axis_name) for leaf in jax.tree.leaves(tree)
    ]
    return functools.reduce(jnp.add, sums) if sums else jnp.zeros([])


def dot(a: Tree, b: Tree, axis_name: AxisName = None) -> jax.Array:
    """The real inner product. Make one side a unit vector first, or it may overflow."""
    return sum_tree(jax.tree.map(lambda x, y: (x.conj() * y).real, a, b), axis_name)


def _compute_max_abs(tree: Tree, axis_name: AxisName) -> jax.Array:
    """The largest entry. Dividing by it first keeps the squares in range."""
    info = jnp.finfo(trees.get_scalar_dtype(tree))
    peaks = [
        _reduce_across_shards(
            lax.pmax, jnp.max(jnp.abs(lax.stop_gradient(x)), initial=0), axis_name
        )
        for x in jax.tree.leaves(tree)
    ]
    return jnp.minimum(functools.reduce(jnp.maximum, peaks, jnp.asarray(info.tiny)), info.max / 8)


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


def compute_norm(tree: Tree, axis_name: AxisName = None) -> jax.Array:
    """‖tree‖ at any scale, in two passes and with no branch."""
    return normalize_tree(tree, axis_name)[0]


def compute_distance(a: Tree, b: Tree, axis_name: AxisName = None) -> jax.Array:
    """‖a − b‖. Each pass has its own difference, since XLA would store a shared one."""
    return _normalize_by_max_abs(
        subtract(a, b), _compute_max_abs(subtract(b, a), axis_name), axis_name
    )[0]


def _is_in_range(square: jax.Array) -> jax.Array:
    """Whether a sum of squares has not overflowed, and has lost nothing visible to underflow."""
    info = jnp.finfo(square.dtype)
    return (square > float(info.tiny) ** 0.5) & (square < float(info.max))


def _subtract_optional(a: Tree, b: Tree) -> Tree:
    return a if b is None else subtract(a, b)


def compute_fast_norm(tree: Tree, axis_name: AxisName = None, *, origin: Tree = None) -> jax.Array:
    """‖tree − origin‖ in one pass, and in two more only if its square is out of range."""
    vector = _subtract_optional(tree, origin)
    square = dot(vector, vector, axis_name)
    is_in_range = _is_in_range(square)

    def compute_scaled_norm() -> jax.Array:
        norm = (
            compute_norm(tree, axis_name)
            if origin is None
            else compute_distance(tree, origin, axis_name)
        )
        return norm.astype(square.dtype)

    return lax.cond(
        is_in_range, lambda: jnp.sqrt(jnp.where(is_in_range, square, 1)), compute_scaled_norm
    )


def compare_vectors(
    a: Tree, b: Tree, axis_name: AxisName = None, *, origins: tuple[Tree, Tree] = (None, None)
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The norms of a − origins[0] and b − origins[1], and their cosine, at any scale."""
    pairs = list(zip((a, b), origins, strict=True))
    squares = [dot(x, x, axis_name) for x in itertools.starmap(_subtract_optional, pairs)]
    # The reversed differences have the same product. XLA would store a shared difference.
    factors = (a, b) if origins[0] is None else map(subtract, origins, (a, b))
    product = dot(*factors, axis_name)  # type: ignore[call-arg]
    is_in_range = _is_in_range(squares[0]) & _is_in_range(squares[1])

    def compare_unscaled() -> tuple[jax.Array, ...]:
        a_norm, b_norm = (jnp.sqrt(jnp.where(is_in_range, square, 1)) for square in squares)
        return a_norm, b_norm, product / (a_norm * b_norm)

    def compare_scaled() -> tuple[jax.Array, ...]:
        norms = [compute_fast_norm(x, axis_name, origin=origin) for x, origin in pairs]
        a_unit, b_unit = (
            trees.divide(_subtract_optional(*pair), jnp.where(norm > 0, norm, 1))
            for pair, norm in zip(pairs, norms, strict=True)
        )
        return *norms, dot(a_unit, b_unit, axis_name)

    return lax.cond(is_in_range, compare_unscaled, compare_scaled)


def divide_safely(numerator: Any, denominator: jax.Array, otherwise: Any) -> jax.Array:
    """A quotient where the denominator is positive, with a finite derivative where it is not."""
    usable = denominator > 0
    return jnp.where(usable, numerator / jnp.where(usable, denominator, 1), otherwise)


def clip_learning_rate(
    alpha: jax.Array, params: Tree, direction: Tree, axis_name: AxisName
) -> jax.Array:
    """Cut `alpha` to a step of the weights' norm if its step is over 10,000 times that norm."""
    unit_rate = divide_safely(
        jnp.maximum(compute_fast_norm(params, axis_name), 1),
        compute_fast_norm(direction, axis_name),
        jnp.inf,
    )
    return jnp.where(alpha > 1e4 * unit_rate, unit_rate, alpha)


def subtract(a: Tree, b: Tree) -> Tree:
    return jax.tree.map(jnp.subtract, a, b)


def multiply(a: Tree, b: Tree) -> Tree:
    return jax.tree.map(jnp.multiply, a, b)


def select(condition: jax.Array, a: Tree, b: Tree) -> Tree:
    def select_leaf(x: jax.Array, y: jax.Array) -> jax.Array:
        return sharding.with_auto_axes(lambda x, y, c: jnp.where(c, x, y), like=x)(x, y, condition)

    return jax.tree.map(select_leaf, a, b)


def compute_leaf_norm(x: jax.Array) -> jax.Array:
    """‖x‖ in one pass. Unlike `compute_norm`, its squares can overflow, from a norm of 1e19."""
    square = jnp.sum(trees.abs_sq(x))
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def overwrite(old: Tree, new: Tree, magnitude: jax.Array) -> Tree:
    """`new`, made to wait for a scalar that is never negative and was computed from `old`.

    XLA can then write it into the buffers of `old`, which it would otherwise copy first.
    """
    return select(magnitude < 0, old, new)
