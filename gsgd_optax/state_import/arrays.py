"""Copying arrays from a source into the storage, dtype and sharding of the new state."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.precision import storage
from gsgd_optax.precision.rounding import NEAREST_ROUNDING_KEY
from gsgd_optax.precision.storage import QuantizedTree
from gsgd_optax.state_import.source_tree import (
    SourceNode,
    decode_array,
    normalize_path,
    raise_mismatch,
)


def _is_quantized(node: Any) -> bool:
    return isinstance(node, QuantizedTree)


def get_codes(node: Any) -> Any:
    return node.codes if _is_quantized(node) else node


def has_arrays(tree: Tree) -> bool:
    """Whether a field has leaves, other than the placeholder in an int8 buffer of no weights."""
    return bool(jax.tree.leaves(jax.tree.map(get_codes, tree, is_leaf=_is_quantized)))


@functools.partial(jax.jit, static_argnums=1)
def _quantize(x: jax.Array, is_square: bool) -> QuantizedTree:
    empty = storage.fill(x, 0.0, jnp.dtype(jnp.int8), is_square)
    return storage.store_like(x, empty, itertools.repeat(NEAREST_ROUNDING_KEY))


def import_arrays(target: Tree, source: SourceNode) -> Tree:
    """The arrays of `source` in the structure of `target`, which must have exactly its paths."""
    unused = dict(source.arrays)

    def take_array(path: Path, expected: Any, is_quantized: bool) -> Any:
        name = "/".join((source.name, *normalize_path(path)))
        stored = unused.pop(normalize_path(path), None)
        if stored is None and 0 in np.shape(expected):  # Orbax cannot store an empty array.
            stored = np.zeros(expected.shape, np.float32 if is_quantized else expected.dtype)
        if stored is None:
            raise_mismatch(f"{name} is missing, expected an array of shape {np.shape(expected)}.")
        if isinstance(expected, jax.Array) and trees.is_key(expected):
            implementation = jax.random.key_impl(expected)
            if not trees.is_key(stored):
                stored = jax.random.wrap_key_data(jnp.asarray(stored), impl=implementation)
        shape = get_codes(stored).shape
        if shape != np.shape(expected):
            raise_mismatch(f"{name} has the shape {shape}, expected {np.shape(expected)}.")
        if is_quantized and _is_quantized(stored) and stored.codes.dtype == expected.dtype:
            return stored
        array = decode_array(stored)
        loses_imaginary_part = jnp.iscomplexobj(array) and not jnp.iscomplexobj(expected)
        is_float_expected = is_quantized or trees.is_float(expected)
        if loses_imaginary_part or (shape and trees.is_float(array) != is_float_expected):
            raise_mismatch(f"{name} has the dtype {array.dtype}, expected {expected.dtype}.")
        if not is_quantized:
            return array
        if jnp.iscomplexobj(expected):
            array = array.astype(expected.dtype)
        return _quantize(array, expected.dtype == jnp.uint8)

    def import_node(keys: Any, node: Any) -> Any:
        path = trees.get_path(keys)
        if not _is_quantized(node):
            return take_array(path, node, False)
        codes = trees.index_by_path(node.codes).items()
        leaves = [take_array((*path, *leaf_path), x, True) for leaf_path, x in codes]
        if not leaves:
            return node
        columns = zip(node, zip(*leaves, strict=True), strict=True)
        return QuantizedTree(*(trees.flatten(tree)[1].unflatten(x) for tree, x in columns))

    imported = jax.tree.map_with_path(import_node, target, is_leaf=_is_quantized)
    if unused:
        name = "/".join((source.name, *next(iter(unused))))
        raise_mismatch(f"{name} has no counterpart in the optimizer's state.")
    return imported


def copy_to_host(x: Any) -> np.ndarray:
    """A writable array, also of one that several processes share. All of them must call this."""
    if not getattr(x, "is_fully_addressable", True):
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.array(x)


def describe_array(x: Any) -> Any:
    """What `copy_like` needs of an array, without its buffer."""
    if not isinstance(x, jax.Array):
        return x
    sharding = x.sharding if x.committed else None
    is_weak = jax.typeof(x).weak_type
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=is_weak)


def copy_like(x: Any, like: Any) -> Any:
    """`x` in a new buffer, with the dtype and sharding of a result of `describe_array`."""
    if not isinstance(like, jax.ShapeDtypeStruct):
        is_numpy = isinstance(like, np.ndarray | np.generic)
        return np.array(x, like.dtype) if is_numpy else type(like)(x)
    if trees.is_key(like):  # type: ignore[arg-type]
        data = jnp.array(np.asarray(jax.random.key_data(x)))
        x = jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    elif like.weak_type and not like.shape:
        x = jnp.asarray(np.asarray(x, like.dtype).item())
    elif isinstance(x, jax.Array) and like.sharding is not None:
        x = jnp.array(x, like.dtype)
    else:
        x = np.array(x, like.dtype)
    return jax.device_put(x, like.sharding)
