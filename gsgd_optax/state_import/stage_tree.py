"""Visiting every stage of a typed state, including those that a preset has packed."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from gsgd_optax.core.composition import PresetState, pack_state, unpack_state
from gsgd_optax.core.state import StageState


def _is_stage_or_preset(node: Any) -> bool:
    return isinstance(node, StageState | PresetState)


def list_stages(state: Any) -> list[StageState]:
    stages = []
    for node in jax.tree.leaves(state, is_leaf=_is_stage_or_preset):
        if isinstance(node, PresetState):
            stages += list_stages(unpack_state(node))
        elif isinstance(node, StageState):
            stages += [node, *list_stages(node.values)]
    return stages


def iterate_values(state: Any, values_type: type) -> Iterator[Any]:
    """The `values` of each stage that has them of this type."""
    return (x.values for x in list_stages(state) if isinstance(x.values, values_type))


def map_stages(function: Callable[[StageState], StageState], state: Any) -> Any:
    """Replace each stage's counter and scalars by `function`'s, in the order of `list_stages`."""

    def map_node(node: Any) -> Any:
        if isinstance(node, PresetState):
            return pack_state(map_stages(function, unpack_state(node)))
        if isinstance(node, StageState):
            return function(node)._replace(values=map_stages(function, node.values))
        return node

    return jax.tree.map(map_node, state, is_leaf=_is_stage_or_preset)
