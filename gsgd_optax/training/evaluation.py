"""Calls of `eval_fn`, the best weights so far, and early stopping."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from gsgd_optax.core.validation import check_count
from gsgd_optax.training import modes, sharding
from gsgd_optax.training.loop import Event
from gsgd_optax.training.model import Variables
from gsgd_optax.training.run_state import BestEvaluation, RunState
from gsgd_optax.training.schedule import Interval
from gsgd_optax.training.task import Task


@dataclasses.dataclass(frozen=True)
class EvaluationOptions:
    """The arguments of `fit` with these names."""

    eval_fn: Callable[..., Any] | None
    best_metric: str | None
    best_mode: str
    early_stopping_rounds: int | None

    def __post_init__(self) -> None:
        if self.eval_fn is not None and not callable(self.eval_fn):
            raise TypeError(f"eval_fn must be a function of params, got {self.eval_fn!r}")
        if self.best_mode not in ("min", "max"):
            raise ValueError(f"best_mode must be 'min' or 'max', got {self.best_mode!r}")
        if self.best_metric is not None and self.eval_fn is None:
            raise ValueError(f"best_metric={self.best_metric!r} needs an eval_fn that returns it.")
        if self.early_stopping_rounds is not None:
            check_count(early_stopping_rounds=self.early_stopping_rounds)
            if self.best_metric is None:
                raise ValueError(
                    f"early_stopping_rounds={self.early_stopping_rounds} needs best_metric, the "
                    "name of a value that eval_fn returns."
                )


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """The callback that evaluates a run, keeps its best weights and stops it early.

    Attributes:
        reserved_names: The history's training columns. Evaluations get `eval_` before these names.
        copies_variables: Whether the state will be donated, which would invalidate the arrays that
            `eval_fn` or `best` holds.
    """

    options: EvaluationOptions
    interval: Interval | None
    task: Task
    reserved_names: Collection[str]
    copies_variables: bool

    def __call__(self, event: Event) -> None:
        run, options = event.run, self.options
        if run.best and (run.best.metric, run.best.mode) != (
            options.best_metric,
            options.best_mode,
        ):
            run.best = None  # It is that of a resumed run with other options.
        if event.is_due(self.interval):
            event.metrics |= self.evaluate(run)
        rounds = options.early_stopping_rounds or math.inf
        has_converged = event.stop_reason in ("tol", "grad_tol")
        if run.best and run.best.evaluations_since >= rounds and not has_converged:
            event.stop_reason = "early_stopping"

    def evaluate(self, run: RunState) -> dict[str, np.ndarray]:
        """Write the evaluation into the last row of the history, and return it."""
        if self.options.eval_fn is None:
            return {}
        variables, model = run.train_state.get_eval_variables(), self.task.model
        if self.copies_variables:
            variables = sharding.copy_arrays(variables)
        params, model_state = model.merge_variables(variables, self.task.frozen)
        arguments = modes.enter_evaluation_mode(params), model_state
        output = self.options.eval_fn(*arguments[: 1 + model.has_state])
        if not isinstance(output, Mapping):
            output = {} if output is None else {"eval": output}
        metrics = {self._name_column(name): _convert_metric(name, x) for name, x in output.items()}
        run.history.update_last_rows({name: x[None] for name, x in metrics.items()})
        run.evaluated_step = run.position.step
        if self.options.best_metric is not None:
            run.best = self._update_best(self.options.best_metric, run, metrics, variables)
        return metrics

    def _name_column(self, name: Any) -> str:
        return f"eval_{name}" if name in self.reserved_names else str(name)

    def _update_best(
        self, name: str, run: RunState, metrics: dict[str, np.ndarray], variables: Variables
    ) -> BestEvaluation:
        value = metrics.get(self._name_column(name))
        if value is None or value.ndim:
            scalars = [name for name, x in metrics.items() if x.ndim == 0]
            raise ValueError(
                f"best_metric must be one of eval_fn's scalars {scalars}, got {name!r}"
            )
        best, sign = run.best, 1 if self.options.best_mode == "min" else -1
        if best is not None:
            is_first_number = math.isnan(best.value) and not np.isnan(value)
            if not (is_first_number or sign * value < sign * best.value):
                return best._replace(evaluations_since=best.evaluations_since + 1)
        step = run.position.step
        return BestEvaluation(name, self.options.best_mode, float(value), step, 0, variables)


def _convert_metric(name: Any, value: Any) -> np.ndarray:
    try:
        return np.asarray(value, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"eval_fn must return numbers or arrays, got {value!r} for {name!r}."
        ) from error
