"""The state of a preset, whose stages share one counter and one array of scalars."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.core import trees
from gsgd_optax.core.state import Counter, StageState
from gsgd_optax.core.trees import Tree


class PresetState(NamedTuple):
    """The state of a chain, with the counters and scalars of its stages stored once.

    A jitted call pays for each array and each node of its arguments, which dominates on small
    models. `layout` has a key `"<path>:<scalar names>"` for each stage, whose typed state is the
    NamedTuple at that path in `stages`. No key depends on the structure of the weights.
    """

    # A node of its own, since optax.tree.set does not look inside the siblings of a field it sets.
    counter: dict[str, jax.Array]
    scalars: jax.Array  # Those of all stages, in the order of the traversal.
    layout: dict[str, None]
    stages: Any


def _map_named_tuples(function: Callable[[Any, str], Any], tree: Tree, prefix: str) -> Tree:
    """Replace each NamedTuple by `function(node, path)`, which recurses into its fields."""

    def is_named_tuple(node: Any) -> bool:
        return isinstance(node, tuple) and hasattr(node, "_fields")

    def map_node(keys: Any, node: Any) -> Any:
        if not is_named_tuple(node):
            return node
        return function(node, f"{prefix}{jax.tree_util.keystr(keys, simple=True, separator='_')}_")

    return jax.tree.map_with_path(map_node, tree, is_leaf=is_named_tuple)


def pack_state(chain_state: Any) -> PresetState:
    """The state of a preset, from that of its `optax.chain`."""
    counters: list[Counter] = []
    scalars: list[jax.Array] = []
    layout: dict[str, None] = {}

    def pack_node(node: Any, path: str) -> Any:
        if isinstance(node, StageState):
            names = sorted(node.scalars)
            counters.append(node.counter)
            scalars.extend(node.scalars[name] for name in names)
            layout[f"{path}:{' '.join(names)}"], node = None, node.values
        return type(node)(*_map_named_tuples(pack_node, tuple(node), path))

    stages = _map_named_tuples(pack_node, chain_state, "")
    if not scalars:
        raise ValueError("A preset must end with gx.lr_schedule(...): add it as the last stage.")
    counter = max(counters, key=lambda counter: counter.rounding_count is not None)
    dtype = trees.get_scalar_dtype(scalars)
    packed = jnp.stack([trees.cast(x, dtype) for x in scalars])
    counts = {name: x for name, x in counter._asdict().items() if x is not None}
    return PresetState(counts, packed, layout, stages)


def unpack_state(state: PresetState) -> Any:
    """The inverse of `pack_state`. Leading axes from `vmap` or `pmap` are kept."""
    (packed,) = jax.tree.leaves(state.scalars)  # An NNX variable may hold the array.
    scalars = (packed[..., index] for index in range(packed.shape[-1]))
    layout = dict(key.rsplit(":", 1) for key in state.layout)
    counter = Counter(state.counter["count"], state.counter.get("rounding_count"))

    def unpack_node(node: Any, path: str) -> Any:
        own_scalars = {name: next(scalars) for name in layout.get(path, "").split()}
        node = type(node)(*_map_named_tuples(unpack_node, tuple(node), path))
        return StageState(counter, own_scalars, node) if path in layout else node

    return _map_named_tuples(unpack_node, state.stages, "")
