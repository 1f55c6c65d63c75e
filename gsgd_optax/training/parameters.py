"""Partitioning of `params` into trained arrays, frozen arrays and static values."""

import sys
from typing import Any

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training.data import conversion


def convert_to_device_array(name: str, value: Any) -> jax.Array:
    """Return a strongly typed array, so that a step cannot change its type."""
    if isinstance(value, jax.Array):
        return value.astype(value.dtype) if jax.typeof(value).weak_type else value
    array = conversion.convert_to_numpy(name, value)
    # A copy, because JAX may share a NumPy buffer that its owner changes later.
    return jax.device_put(conversion.cast_to_device_dtype(name, array, copy=True))


def convert_tree(name: str, tree: Tree) -> Tree:
    return jax.tree.map_with_path(
        lambda keys, x: convert_to_device_array(name + jax.tree_util.keystr(keys), x), tree
    )


def split_tree(params: Tree, mask: Any) -> tuple[Tree, dict[int, jax.Array], dict[int, Any]]:
    """Partition the leaves of `params`. `mask` is the `trainable` argument of `fit`.

    Returns:
        The trained arrays, with None at every other leaf; the frozen arrays on the device, by leaf
        index; and the leaves that are neither trained nor JAX arrays, unchanged and by leaf index.
    """
    keyed_leaves, structure = jax.tree.leaves_with_path(params), trees.flatten(params)[1]
    is_static = _flag_equinox_numbers(params)
    numeric = [
        None if static or not (_is_array(x) or isinstance(x, float | complex)) else x
        for (_, x), static in zip(keyed_leaves, is_static, strict=True)
    ]
    candidates = jax.tree.unflatten(structure, numeric)
    flags = structure.flatten_up_to(trees.broadcast_mask(mask, params, candidates))

    weights: list[Any] = [None] * len(keyed_leaves)
    frozen, host_leaves = {}, {}
    for index, ((keys, leaf), flag) in enumerate(zip(keyed_leaves, flags, strict=True)):
        name = "params" + jax.tree_util.keystr(keys)
        if numeric[index] is None:
            host_leaves[index] = leaf
            continue
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(
                f"trainable must be True or False at {name}, got {flag!r}. An NNX filter needs "
                "an nnx.Module as params."
            )
        if mask is None and not _is_array(leaf):
            raise ValueError(
                f"{name} is the Python number {leaf!r}, so it is unclear whether to train it. To "
                f"train it, pass jnp.array({leaf!r}). To keep it constant, set it to False in "
                "trainable=, or let loss_fn close over it."
            )
        array = leaf if isinstance(leaf, jax.Array) else conversion.convert_to_numpy(name, leaf)
        if flag and trees.is_float(array):
            weights[index] = convert_to_device_array(name, array)
        elif isinstance(array, jax.Array):
            frozen[index] = array
        else:
            host_leaves[index] = leaf
            if _is_array(leaf) and not conversion.overflows_on_device(array):
                frozen[index] = convert_to_device_array(name, array)
    if all(weight is None for weight in weights):
        raise ValueError(
            "params has no float or complex array to train"
            + (": pass float arrays." if mask is None else ": select at least one in trainable.")
        )
    return structure.unflatten(weights), frozen, host_leaves


def make_nnx_filter(module: Any, trainable: Any) -> Any:
    """Return the filter of the variables to train, from an NNX filter or a mask."""
    nnx = sys.modules["flax.nnx"]
    if trainable is None:
        return nnx.Param
    if isinstance(trainable, dict | nnx.State | nnx.Module):
        state = nnx.state(module, nnx.Param)
        flags = trees.index_by_path(trees.broadcast_mask(trainable, state, state))
        return lambda path, _: bool(flags.get(tuple(map(str, path)), False))
    # A filter by path also matches the variables that the forward pass updates.
    return nnx.All(trainable, nnx.Not(nnx.Any(nnx.BatchStat, nnx.RngState, nnx.Cache)))


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array) or conversion.is_instance_of(leaf, "torch", "Tensor")


def _flag_equinox_numbers(params: Tree) -> list[bool]:
    """For each leaf, whether it is a non-array in an Equinox module, such as a dropout rate."""

    def is_module(node: Any) -> bool:
        return conversion.is_instance_of(node, "equinox", "Module")

    return [
        is_module(node) and not _is_array(leaf)
        for node in jax.tree.leaves(params, is_module)
        for leaf in jax.tree.leaves(node)
    ]
