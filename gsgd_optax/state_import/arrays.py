"""Checking a source's arrays, and converting them to the storage of the target."""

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
from gsgd_optax.state_import.source_tree import SourceNode, normalize_path, raise_mismatch


def _is_quantized(node: Any) -> bool:
    return isinstance(node, QuantizedTree)


def get_codes(node: Any) -> Any:
    return node.codes if _is_quantized(node) else node


def has_arrays(tree: Tree) -> bool:
    """Whether a field has leaves, other than the placeholder in an int8 buffer of no weights."""
    return bool(jax.tree.leaves(jax.tree.map(get_codes, tree, is_leaf=_is_quantized)))


def decode_array(stored: Any) -> Any:
    """One leaf of a source as an array of at least 32 bits, on the host or device that holds it."""
    if _is_quantized(stored):
        return storage.unpack(stored)
    return stored.astype(trees.get_working_dtype(stored)) if trees.is_float(stored) else stored


def copy_to_host(x: Any) -> np.ndarray:
    """A writable array, also of one that several processes share. All of them must call this."""
    if not getattr(x, "is_fully_addressable", True):
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.array(x)


def convert_centered_moment(x: Any, mean: Any, name: str) -> Any:
    """`nu` from the variance `x`, or `variance` from the mean square `x`."""
    x, mean_square = decode_array(x), abs(decode_array(mean)) ** 2
    if name == "nu":
        return x + mean_square
    return (x - mean_square).clip(np.finfo(x.dtype).eps * x)


def import_arrays(target: Tree, source: SourceNode) -> Tree:
    """The arrays of `source` in the structure of `target`, which must have exactly its paths."""
    unread = dict(source.arrays)

    def import_leaf(path: Path, expected: Any, is_quantized: bool) -> Any:
        path = normalize_path(path)
        name = "/".join((source.name, *path))
        return _convert_array(name, unread.pop(path, None), expected, is_quantized)

    def import_node(keys: Any, node: Any) -> Any:
        path = trees.get_path(keys)
        if not _is_quantized(node):
            return import_leaf(path, node, False)
        codes = trees.index_by_path(node.codes).items()
        leaves = [import_leaf((*path, *leaf_path), x, True) for leaf_path, x in codes]
        if not leaves:
            return node
        columns = zip(node, zip(*leaves, strict=True), strict=True)
        return QuantizedTree(*(trees.flatten(tree)[1].unflatten(x) for tree, x in columns))

    imported = jax.tree.map_with_path(import_node, target, is_leaf=_is_quantized)
    for path in unread:
        name = "/".join((source.name, *path))
        raise_mismatch(f"{name} has no counterpart in the optimizer's state.")
    return imported


def _convert_array(name: str, stored: Any, expected: Any, is_quantized: bool) -> Any:
    """`stored` as an array, or as a `QuantizedTree` if `expected` is the codes of one."""
    if stored is None and 0 in np.shape(expected):  # Orbax cannot store an empty array.
        stored = np.zeros(expected.shape, np.float32 if is_quantized else expected.dtype)
    if stored is None:
        raise_mismatch(f"{name} is missing, expected an array of shape {np.shape(expected)}.")
    if isinstance(expected, jax.Array) and trees.is_key(expected) and not trees.is_key(stored):
        stored = jax.random.wrap_key_data(jnp.asarray(stored), impl=jax.random.key_impl(expected))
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
    return _quantize_array(array, expected.dtype == jnp.uint8)


@functools.partial(jax.jit, static_argnums=1)
def _quantize_array(x: jax.Array, is_square: bool) -> QuantizedTree:
    empty = storage.fill(x, 0.0, jnp.dtype(jnp.int8), is_square)
    return storage.store_like(x, empty, itertools.repeat(NEAREST_ROUNDING_KEY))
