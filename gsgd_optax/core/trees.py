"""Leaf filtering, dtypes, paths and masks of pytrees."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Tree = Any
Path = tuple[str, ...]


def flatten(tree: Tree) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose own annotation of the structure mypy cannot resolve."""
    return jax.tree.flatten(tree)


def map_leaves(function: Callable[..., Any], *trees: Tree) -> Tree:
    """`jax.tree.map` for arithmetic. Under jit, many leaves of one shape are traced once."""
    leaves = jax.tree.leaves(trees[0])
    has_many_leaves = len(leaves) > 16 and isinstance(leaves[0], jax.core.Tracer)
    return jax.tree.map(jax.jit(function) if has_many_leaves else function, *trees)


def is_none(node: Any) -> bool:
    return node is None


def is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def is_float(leaf: Any) -> bool:
    """Whether a leaf is real or complex, and so can be trained."""
    if isinstance(leaf, float | complex):
        return True
    is_array = hasattr(leaf, "dtype") and not isinstance(leaf, type)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def get_working_dtype(leaf: Any) -> Any:
    """The dtype of a leaf's arithmetic and default state: its own, but at least float32."""
    dtype = jnp.result_type(leaf)
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)


def get_scalar_dtype(tree: Tree) -> Any:
    """The real dtype that is wide enough for every weight of the tree."""
    dtypes = {get_working_dtype(leaf) for leaf in jax.tree.leaves(tree) if is_float(leaf)}
    is_double = any(jnp.finfo(dtype).bits == 64 for dtype in dtypes)
    return jnp.float64 if is_double else jnp.float32


def cast(leaf: Any, dtype: Any) -> jax.Array:
    """`jnp.asarray`, but quick to trace where there is nothing to do, which is most leaves."""
    if isinstance(leaf, jax.Array) and leaf.dtype == dtype and not jax.typeof(leaf).weak_type:
        return leaf
    return jnp.asarray(leaf, dtype)


def get_weights(tree: Tree) -> Tree:
    """The tree as a stage sees it: floats in their working dtype, and None for all else."""
    return jax.tree.map(lambda x: cast(x, get_working_dtype(x)) if is_float(x) else None, tree)


def materialize(tree: Tree) -> Tree:
    """Replace each `jax.ShapeDtypeStruct` by zeros, so that `init` accepts abstract params."""

    def make_zeros(x: Any) -> Any:
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        return jnp.zeros(x.shape, x.dtype, device=x.sharding) if is_float(x) else x

    return jax.tree.map(make_zeros, tree)


def fill_missing_leaves(preferred: Tree, fallback: Tree) -> Tree:
    """Fill the Nones of one tree from another."""
    return jax.tree.map(lambda a, b: b if a is None else a, preferred, fallback, is_leaf=is_none)


def abs_sq(x: jax.Array) -> jax.Array:
    """The squared magnitude of each element, which is real."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def divide(tree: Tree, divisor: Any) -> Tree:
    inverse = 1 / divisor
    return jax.tree.map(lambda x: x * inverse, tree)


def get_path(keys: jax.tree_util.KeyPath) -> Path:
    """A leaf's address, the same whether or not an NNX variable holds it."""
    if keys and keys[-1] == jax.tree_util.GetAttrKey("value"):
        keys = keys[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def index_by_path(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> dict[Path, Any]:
    """The leaves by their paths, which are tuples of strings."""
    return {get_path(keys): x for keys, x in jax.tree.leaves_with_path(tree, is_leaf=is_leaf)}


def format_path(path: Path) -> str:
    """A path as an error message shows it."""
    return "/".join(path) or "<root>"


def get_shapes(tree: Tree) -> dict[str, Any]:
    return {format_path(path): jnp.shape(leaf) for path, leaf in index_by_path(tree).items()}


def describe_differences(first: dict[str, Any], second: dict[str, Any]) -> str:
    """The first few entries in which two descriptions differ, for an error message."""
    found = [
        f"{key}: {first.get(key, 'absent')} against {second.get(key, 'absent')}"
        for key in {**first, **second}
        if first.get(key) != second.get(key)
    ]
    return "; ".join(found[:4]) + (f"; and {len(found) - 4} more" if len(found) > 4 else "")


def align_gradients(grads: Tree, params: Tree) -> Tree:
    """`grads` with the structure of `params`: None wherever a leaf has no usable gradient."""

    def align_leaf(g: Any, p: Any) -> Any:
        if g is None or (not hasattr(g, "shape") and not jnp.isscalar(g)):
            return jax.tree.map(lambda _: None, p)
        if not jax.tree_util.all_leaves([p], is_leaf=is_none):
            raise ValueError("one array for a subtree of params")
        if not is_float(p) or getattr(g, "dtype", None) == jax.dtypes.float0:
            return None
        if jnp.shape(g) != jnp.shape(p):
            raise ValueError("the shapes differ")
        return g

    try:
        return jax.tree.map(align_leaf, grads, params, is_leaf=is_none)
    except ValueError as error:
        detail = describe_differences(get_shapes(grads), get_shapes(params)) or error
        raise ValueError(
            f"grads must have the structure and shapes of params, got {detail}. Differentiate "
            "with respect to the same pytree that init and update receive."
        ) from None


def look_up_prefix(entries: dict[Path, Any], path: Path) -> list[Any]:
    """The entry at `path` or at its nearest ancestor, as a list that is empty if there is none."""
    return [entries[path[:n]] for n in range(len(path), -1, -1) if path[:n] in entries][:1]


def is_function(value: Any, params: Tree) -> bool:
    """Whether `value` is a function, and not a pytree with the type of a callable `params`."""
    return callable(value) and type(value) is not type(params)


def broadcast_mask(mask: Any, params: Tree, weights: Tree) -> Tree:
    """A flag for each leaf of `weights`, from None, a prefix tree or a function of `params`.

    Leaves are matched by path, so that a mask for the whole model also works inside a partition.
    """
    mask = mask(params) if is_function(mask, params) else mask
    flags = index_by_path(True if mask is None else mask)

    def get_flag(keys: jax.tree_util.KeyPath, _: Any) -> Any:
        found = look_up_prefix(flags, get_path(keys))
        if not found:
            raise ValueError(
                f"mask has no entry for {format_path(get_path(keys))}: give it the structure of "
                "params, with a boolean at each leaf."
            )
        return found[0]

    return jax.tree.map_with_path(get_flag, weights)


def restore_skipped_leaves(new: Tree, old: Tree, skipped: Tree) -> Tree:
    """Take `new`, except in its weight-shaped subtrees at the leaves flagged in `skipped`."""
    flags, structure = flatten(skipped)
    if not any(flags):
        return new

    def is_weight_shaped(node: Any) -> bool:
        return structure == jax.tree.structure(node)

    def restore_node(a: Any, b: Any) -> Any:
        if not is_weight_shaped(a):
            return a
        return jax.tree.map(lambda skip, x, y: y if skip else x, skipped, a, b)

    return jax.tree.map(restore_node, new, old, is_leaf=is_weight_shaped)


def promote_dtypes(first: Any, second: Any) -> Any:
    """JAX's standard promotion, whatever `jax_numpy_dtype_promotion` is set to."""
    if first == second:
        return first
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(first, second)


def cast_constant(value: Any, tree: Tree) -> Any:
    """A hyperparameter for arithmetic on `tree`: a Python float, or a scalar of its dtype."""
    if isinstance(value, numbers.Real):
        return float(value)
    return cast(cast_to_context_mesh(value), get_scalar_dtype(tree))


def cast_to_context_mesh(tree: Tree) -> Tree:
    """Make arrays with explicit axes usable inside `sharding.use_auto_axes`. Nothing moves."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes or not mesh.auto_axes:
        return tree

    def cast_leaf(x: Any) -> Any:
        is_explicit = isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes
        return jax.sharding.reshard(x, jax.sharding.PartitionSpec()) if is_explicit else x

    return jax.tree.map(cast_leaf, tree)


def _is_metadata_box(node: Any) -> bool:
    """Whether a node is an `nn.Partitioned` or an NNX variable around one array."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [keys for keys, _ in children] == [(jax.tree_util.GetAttrKey("value"),)]


def strip_metadata(tree: Tree) -> Tree:
    """The stored form of a tree whose arrays do not have the weights' shapes.

    It drops Flax's boxes, whose partition specs would not fit. A tree with no leaves becomes a
    scalar, which tells `optax.tree.map_params` that this field is not a copy of the params.
    """
    if not jax.tree.leaves(tree):
        return np.zeros((), np.float32)
    return jax.tree.map(
        lambda node: next(iter(jax.tree.leaves(node)), None), tree, is_leaf=_is_metadata_box
    )


def restore_metadata(stripped: Tree, template: Tree) -> Tree:
    """The inverse of `strip_metadata`, with the structure of `template`."""
    leaves, structure = flatten(template)
    return structure.unflatten(jax.tree.leaves(stripped) if leaves else [])
