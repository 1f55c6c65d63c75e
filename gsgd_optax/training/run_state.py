"""Everything that is needed to continue a run, and what must match to do so."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from gsgd_optax.core.trees import Tree
from gsgd_optax.training.data.batch_reader import IteratorState
from gsgd_optax.training.data.chunk import Position
from gsgd_optax.training.history import History, MetricAverager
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
    """A run after `position.step` steps."""

    train_state: TrainState
    position: Position = dataclasses.field(default_factory=Position)
    history: History = dataclasses.field(default_factory=History)
    averager: MetricAverager = dataclasses.field(default_factory=MetricAverager)
    evaluated_step: int = 0
    best: BestEvaluation | None = None
    iterator_state: IteratorState | None = None

    def copy(self) -> "RunState":
        """Return a run that can be changed independently. Device arrays are shared."""
        history, averager = History(self.history.get_columns()), dataclasses.replace(self.averager)
        return dataclasses.replace(self, history=history, averager=averager)

    def close_row(self, with_step: bool) -> None:
        """Append the means of the steps since the last row, if there are any."""
        row = self.averager.pop_row()
        if row:
            step = {"step": np.array([self.position.step], np.float64)} if with_step else {}
            self.history.append_rows(row | step)


def name_arrays(parts: dict[str, Tree]) -> dict[str, Any]:
    """Return each leaf under the name that it has in a checkpoint."""
    return {
        part + jax.tree_util.keystr(keys): leaf
        for part, tree in parts.items()
        for keys, leaf in jax.tree.leaves_with_path(tree)
    }


def name_state_arrays(state: TrainState) -> dict[str, Any]:
    """The order is that of `jax.tree.leaves(state)`."""
    return name_arrays(
        {
            "params": state.variables.weights,
            "model_state": state.variables.mutable,
            "opt_state": state.opt_state,
            "multi_steps_loss": state.multi_steps_loss,
        }
    )


def describe_arrays(arrays: dict[str, Any]) -> dict[str, str]:
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()}


def check_same_settings(
    stored: dict[str, Any], passed: dict[str, Any], title: str, fix: str
) -> None:
    differences = [
        f"{name}={stored.get(name, 'absent')} stored, {name}={passed.get(name, 'absent')} passed"
        for name in stored | passed
        if stored.get(name) != passed.get(name)
    ]
    if differences:
        unlisted_count = len(differences) - _LISTED_DIFFERENCE_COUNT
        listed = differences[:_LISTED_DIFFERENCE_COUNT] + [f"and {unlisted_count} more"] * (
            unlisted_count > 0
        )
        raise ValueError(f"{title}: {'; '.join(listed)}. Pass the stored values, or {fix}.")
