"""Traversing any optimizer's state."""

import functools
import operator
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import optax

from gsgd_optax.core import trees
from gsgd_optax.core.composition import PresetState, unpack_state
from gsgd_optax.core.state import StageState
from gsgd_optax.core.trees import Path
from gsgd_optax.precision import storage
from gsgd_optax.stages.learning_rate import LearningRateState

# The keys of the states that the accessors read, after a restore without a target.
_UNTYPED_KEYS = (
    {"counter", "scalars", "values"},
    {"counter", "scalars", "stages"},
    {"count", "kept"},
    {"remainder", "inner_state"},
    {"z", "b1", "weight_sum"},
)


class AtLookaheadState(NamedTuple):
    """Marks the scope of one `at_lookahead`."""

    inner_state: optax.OptState


class StateNode(NamedTuple):
    """One transform's state, and its position in the optimizer."""

    state: Any
    labels: tuple[Any, ...] = ()  # Those of the enclosing partitions, outside any preset.
    later_states: tuple[Any, ...] = ()  # Those of the transforms that run after it.
    is_at_lookahead: bool = False
    preset: PresetState | None = None

    @property
    def values(self) -> Any:
        """A stage's typed state, or any other transform's state."""
        return self.state.values if isinstance(self.state, StageState) else self.state

    def has_type(self, state_type: type) -> bool:
        return isinstance(self.values, state_type)


def _flatten_chain(state: Any) -> list[Any]:
    """The states of the transforms that run one after another, through nested chains."""
    if isinstance(state, optax.InjectStatefulHyperparamsState):
        return _flatten_chain(state.inner_state)
    if type(state) is tuple or isinstance(state, OrderedDict):
        links = state.values() if isinstance(state, OrderedDict) else state
        return [node for link in links for node in _flatten_chain(link)]
    return [state]


def iterate_states(opt_state: Any, parent: StateNode | None = None) -> Iterator[StateNode]:
    """Every node of an optimizer's state, outermost first."""
    parent, chain = parent or StateNode(None), _flatten_chain(opt_state)
    for index, state in enumerate(chain):
        if jax.tree_util.all_leaves([state]):
            continue
        if isinstance(state, Mapping) and any(keys <= state.keys() for keys in _UNTYPED_KEYS):
            raise ValueError(
                "opt_state holds plain dicts in place of the optimizer's state types. Restore it "
                "with optimizer.init(params) as the target, or convert it with gx.import_state."
            )
        node = parent._replace(
            state=state, later_states=(*chain[index + 1 :], *parent.later_states)
        )
        yield node
        if isinstance(state, AtLookaheadState):
            node = node._replace(is_at_lookahead=True)
        if isinstance(state, PresetState):
            yield from iterate_states(unpack_state(state), node._replace(preset=state))
        elif isinstance(state, optax.PartitionState):
            for label, child in sorted(state.inner_states.items()):
                labels = (*node.labels, label) if node.preset is None else node.labels
                yield from iterate_states(child, node._replace(labels=labels))
        elif not isinstance(state, StageState):
            for child in jax.tree.leaves(state, is_leaf=functools.partial(operator.is_not, state)):
                yield from iterate_states(child, node)


def find_unique_state(opt_state: Any, state_type: type) -> Any:
    """The one state of this type, or None if there are none or several."""
    found = [node.values for node in iterate_states(opt_state) if node.has_type(state_type)]
    return found[0] if len(found) == 1 else None


def get_array(field: Any) -> jax.Array:
    """The array in a field of state, out of the NNX variable that may hold it."""
    (value,) = jax.tree.leaves(field)
    return value


def compute_lookahead_offsets(heavy_ball: StateNode) -> dict[Path, jax.Array]:
    """From W_k to the lookahead point, at each leaf of one `heavy_ball`."""
    steps = trees.index_by_path(storage.unpack(heavy_ball.values.slot["trace"]))
    check_step_is_final(heavy_ball, steps)
    coefficient = get_array(heavy_ball.state.scalars["lookahead"])
    return {path: coefficient * step for path, step in steps.items()}


def check_step_is_final(stage: StateNode, paths: Mapping[Path, Any]) -> None:
    """Raise if a transform after `lr_schedule` may change a step that `stage` has recorded."""
    later_states = iter(stage.later_states)
    for state in later_states:
        if find_unique_state(state, LearningRateState) is not None:
            break
    for state in later_states:
        if not _is_masked_out(state, paths):
            raise ValueError(
                f"A transform with {type(state).__name__} follows lr_schedule. It may change the "
                "step, so the lookahead point or the schedule-free average would be wrong. Move "
                "scaling into the rate, projections into gx.proximal, and frozen leaves into "
                "optax.partition."
            )


def _is_masked_out(state: Any, paths: Mapping[Path, Any]) -> bool:
    """Whether a state shows that its transform is masked off all these leaves."""
    if not isinstance(state, optax.MaskedState):
        return not paths
    nodes = trees.index_by_path(state, trees.is_masked)
    masked = {path[i:] for path, x in nodes.items() if trees.is_masked(x) for i in range(len(path))}
    return all(any(path[: n + 1] in masked for n in range(len(path))) for path in paths)
