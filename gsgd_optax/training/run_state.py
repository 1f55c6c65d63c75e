"""Everything that is needed to continue a run, the names of its arrays, and what must match."""

import copy
import dataclasses
from typing import Any, NamedTuple

import jax

from gsgd_optax.core.trees import Tree
from gsgd_optax.training.data.chunk import BatchSource, Position
from gsgd_optax.training.data.step_reader import IteratorState
from gsgd_optax.training.history import History
from gsgd_optax.training.model import Variables
from gsgd_optax.training.train_step import TrainState

_LISTED_DIFFERENCE_COUNT = 4


class BestEvaluation(NamedTuple):
    """The best value of one metric so far, and the number of evaluations since."""

    metric: str
    mode: str
    value: float
    step: int
    evaluations_since: int
    variables: Variables


@dataclasses.dataclass
class RunState:
    """A run after `position.step` steps.

    Attributes:
        exhausted_length: If the last epoch was the whole of an iterator, its number of steps.
    """

    train_state: TrainState
    position: Position = dataclasses.field(default_factory=Position)
    history: History = dataclasses.field(default_factory=History)
    last_loss: float = float("nan")
    exhausted_length: int = 0
    evaluated_step: int = 0
    best: BestEvaluation | None = None
    iterator_state: IteratorState | None = None

    def copy(self) -> "RunState":
        """Return a run that can be changed independently. Device arrays are shared."""
        return dataclasses.replace(self, history=copy.deepcopy(self.history))


def name_arrays(parts: dict[str, Tree]) -> dict[str, Any]:
    """Return each leaf under the name that it has in a checkpoint."""
    return {
        part + jax.tree_util.keystr(keys): leaf
        for part, tree in parts.items()
        for keys, leaf in jax.tree.leaves_with_path(tree)
    }


def name_state_arrays(state: TrainState) -> dict[str, Any]:
    """The order is that of `jax.tree.leaves(state)`."""
    names = "params", "model_state", "opt_state", "multi_steps_loss", "eval_model_state"
    return name_arrays(dict(zip(names, (*state.variables, *state[1:]), strict=True)))


def describe_arrays(arrays: dict[str, Any]) -> dict[str, str]:
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()}


def describe_settings(source: BatchSource, state: TrainState) -> dict[str, Any]:
    """Return what must be equal for one call to continue the run of another."""
    return source.settings | describe_arrays(name_state_arrays(state))


def check_same_settings(
    stored: dict[str, Any], passed: dict[str, Any], title: str, fix: str
) -> None:
    differences = [
        f"{name}={stored.get(name, 'absent')} stored, {name}={passed.get(name, 'absent')} passed"
        for name in stored | passed
        if stored.get(name) != passed.get(name)
    ]
    unlisted_count = len(differences) - _LISTED_DIFFERENCE_COUNT
    if unlisted_count > 0:
        differences[_LISTED_DIFFERENCE_COUNT:] = [f"and {unlisted_count} more"]
    if differences:
        raise ValueError(f"{title}: {'; '.join(differences)}. Pass the stored values, or {fix}.")
