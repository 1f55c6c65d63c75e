"""The rounding remainders of 16-bit weights, matched by the weight's path."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.precision.master_weights import MasterWeightsState
from gsgd_optax.precision.remainder import add_remainder, get_bit_count, split_step
from gsgd_optax.precision.rounding import MANTISSA_BITS, NEAREST_ROUNDING_KEY
from gsgd_optax.state_import.source_tree import SourceNode, normalize_path, raise_mismatch
from gsgd_optax.state_import.target_tree import map_states


@functools.partial(jax.jit, static_argnums=2)
def _convert_remainder(weight: jax.Array, stored: jax.Array, bit_count: int) -> jax.Array:
    x = weight.astype(jnp.float32)
    master = x + stored if trees.is_float(stored) else add_remainder(weight, stored)
    key, float32 = NEAREST_ROUNDING_KEY, jnp.dtype(jnp.float32)
    update, remainder = split_step(master, jnp.zeros([]), weight, key, float32, bit_count)
    # A remainder of +1/2 ULP belongs to the next weight. Here the weight must stay as it is, so
    # it gets the largest remainder that a float32 master weight resolves.
    resolved_bits = min(bit_count, MANTISSA_BITS - jnp.finfo(weight.dtype).nmant)
    largest = 2 ** (bit_count - 1) - 2 ** (bit_count - resolved_bits)
    return jnp.where(update == 0, remainder, largest)


def _drop_stale_remainder(weight: np.ndarray, remainder: np.ndarray) -> np.ndarray:
    """Format 1 ignored a remainder that rounding to this weight could not have left."""
    is_valid = (weight.astype(np.float32) + remainder).astype(weight.dtype) == weight
    return np.where(is_valid, remainder, np.float32(0))


def import_remainders(state: Any, source: SourceNode, params: Tree) -> Any:
    """Fill each `MasterWeightsState`, wherever in the source its weights' remainders are."""
    nodes = [x for x in source.iterate_nodes() if x.has_only_fields(*MasterWeightsState._fields)]
    counts = [x["rounding_count"].get_scalar() for x in nodes if "rounding_count" in x.fields]
    weights = {normalize_path(path): x for path, x in trees.index_by_path(params).items()}
    if isinstance(params, optax.LookaheadParams):  # The optimizer trains the `fast` half.
        weights |= {path[1:]: x for path, x in weights.items() if path[0] == "fast"}
    stored = {}
    for node in nodes:
        for path, remainder in node["remainder"].arrays.items():
            name = "/".join((node["remainder"].name, *path))
            if path not in weights or jnp.shape(weights[path]) != remainder.shape:
                raise_mismatch(f"{name} has no weight of its shape {remainder.shape} in params.")
            stored[path] = name, remainder, weights[path]

    def import_leaf(keys: Any, initial: jax.Array) -> Any:
        path = normalize_path(trees.get_path(keys))
        if path not in stored:
            return initial
        name, remainder, weight = stored[path]
        if remainder.dtype == initial.dtype:
            return remainder
        if isinstance(weight, jax.ShapeDtypeStruct):
            raise ValueError(f"{name} is relative to its weight: pass concrete params.")
        if trees.is_float(remainder):
            remainder = _drop_stale_remainder(np.asarray(weight), np.asarray(remainder))
        if isinstance(weight, jax.Array):
            remainder = jax.device_put(remainder, weight.sharding)
        return _convert_remainder(weight, remainder, get_bit_count(initial))

    def import_node(node: Any) -> Any:
        remainder = jax.tree.map_with_path(import_leaf, node.remainder)
        return node._replace(remainder=remainder, rounding_count=np.uint32(max(counts, default=0)))

    return map_states(import_node, state, MasterWeightsState)
