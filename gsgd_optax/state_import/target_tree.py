"""Reading and rebuilding the target, which is the typed state that the optimizer's `init` gives."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.composition import PresetState, pack_state, unpack_state
from gsgd_optax.core.state import Counter, StageState
from gsgd_optax.core.trees import Path
from gsgd_optax.stages.gradient_scale import GradientScaleState
from gsgd_optax.stages.learning_rate import LearningRateState
from gsgd_optax.state_import.arrays import has_arrays
from gsgd_optax.state_import.source_tree import get_sort_key


def index_states(state: Any, state_type: Any) -> dict[Path, Any]:
    """The NamedTuples of `state_type` by path, also inside presets and inside each other."""
    found: dict[Path, Any] = {}
    types = state_type, PresetState
    for keys, node in jax.tree.leaves_with_path(state, lambda x: isinstance(x, types)):
        if isinstance(node, types):
            path = trees.get_path(keys)
            inner = unpack_state(node) if isinstance(node, PresetState) else tuple(node)
            found |= {path + key: x for key, x in index_states(inner, state_type).items()}
            if isinstance(node, state_type):
                found[path] = node
    return found


def list_stages(state: Any) -> list[StageState]:
    return list(index_states(state, StageState).values())


def map_states(function: Callable[[Any], Any], state: Any, state_type: Any) -> Any:
    """Replace each node that `index_states` finds by `function(node)`, in the same order."""

    def map_node(node: Any) -> Any:
        if isinstance(node, PresetState):
            return pack_state(map_states(function, unpack_state(node), state_type))
        if isinstance(node, state_type):
            return function(state_type(*map_states(function, tuple(node), state_type)))
        return node

    return jax.tree.map(map_node, state, is_leaf=lambda x: isinstance(x, state_type | PresetState))


def list_in_source_order(state: Any, state_type: type) -> list[Any]:
    """The nodes of `index_states`, in the order in which a source of this state has them."""
    states = index_states(state, state_type)
    return [states[path] for path in sorted(states, key=lambda x: list(map(get_sort_key, x)))]


def iterate_values(state: Any, values_type: type) -> Iterator[Any]:
    """The `values` of each stage that has them of this type, in the order of a source."""
    stages = list_in_source_order(state, StageState)
    yield from (stage.values for stage in stages if isinstance(stage.values, values_type))


def iterate_with_auto(state: Any, values_type: type) -> Iterator[tuple[Any, dict[type, Any]]]:
    """`iterate_values`, each with the `values` by type of the `auto` that it is in, or with {}.

    An `auto` is the stages from a `rescale_gradient` to the next `lr_schedule`.
    """
    pairs = []
    auto: dict[type, Any] = {}
    for values in iterate_values(state, tuple):
        if auto or isinstance(values, GradientScaleState):
            auto[type(values)] = values
        if isinstance(values, values_type):
            pairs.append((values, auto or {}))
        if isinstance(values, LearningRateState):
            auto = {}
    yield from pairs


def get_fields(stage: StageState) -> dict[str, Any]:
    """A stage's fields that hold arrays, under the names of a `Record`, less its inner stages."""
    fields = stage.values._asdict()
    if isinstance(fields.get("slot"), dict):
        fields |= {"last_step" if k == "trace" else k: x for k, x in fields.pop("slot").items()}
    return {name: x for name, x in fields.items() if name != "inner_state" and has_arrays(x)}


def replace_fields(stage: StageState, fields: dict[str, Any]) -> StageState:
    """The inverse of `get_fields`."""
    if isinstance(slot := getattr(stage.values, "slot", None), dict):
        fields = {"trace" if name == "last_step" else name: x for name, x in fields.items()}
        fields["slot"] = {name: fields.pop(name, x) for name, x in slot.items()}
    return stage._replace(values=stage.values._replace(**fields))


def replace_scalars(
    stage: StageState, scalars: dict[str, Any], count: int, rounding_count: int
) -> StageState:
    """`stage` with these scalars and counts, in its own dtypes."""
    has_rounding = stage.counter.rounding_count is not None
    counts: Any = np.int32(count), np.uint32(rounding_count) if has_rounding else None
    scalars = {name: np.asarray(x, stage.scalars[name].dtype) for name, x in scalars.items()}
    return StageState(Counter(*counts), scalars, stage.values)
