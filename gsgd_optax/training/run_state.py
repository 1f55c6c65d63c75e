"""Everything that is needed to continue a run, and what must match to do so."""

import copy
import dataclasses
from typing import Any, NamedTuple

from gsgd_optax.training.array_names import describe_arrays, name_state_arrays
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
    if stored.get("batch_size") != passed.get("batch_size"):
        differences.append("batch_size counts the samples of all accumulation_steps")
    if differences:
        raise ValueError(f"{title}: {'; '.join(differences)}. Pass the stored values, or {fix}.")
