"""What happens between steps: rows of the history, evaluation, stopping and the progress bar."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from gsgd_optax.training import sharding
from gsgd_optax.training.data.chunk import Position
from gsgd_optax.training.history import Columns
from gsgd_optax.training.loop import Callback, Event
from gsgd_optax.training.model import Variables
from gsgd_optax.training.run_state import BestEvaluation, RunState
from gsgd_optax.training.schedule import Schedule
from gsgd_optax.training.train_step import TrainStep, has_converged


@dataclasses.dataclass(frozen=True)
class Monitor:
    """The callback that logs, evaluates and stops a run.

    The attributes from `callbacks` on are the arguments of `fit` with these names.
    """

    train_step: TrainStep
    schedule: Schedule
    start_step: int
    callbacks: Sequence[Callable[..., Any]]
    eval_fn: Callable[..., Any] | None
    best_metric: str | None
    best_mode: str
    early_stopping_rounds: int | None
    tol: float | None

    def __call__(self, event: Event) -> None:
        run, metrics = event.run, Columns()
        if run.best and (run.best.metric, run.best.mode) != (self.best_metric, self.best_mode):
            run.best = None  # It is that of a resumed run with other options.
        is_evaluation_due = self.eval_fn is not None and event.is_due(self.schedule.evaluation)
        if is_evaluation_due or event.is_due(self.schedule.log):
            run.history.close_row()
            metrics |= run.history.last_means
        if is_evaluation_due:
            metrics |= self._evaluate_run(run)
        if event.stop_reason not in ("tol", "grad_tol"):
            event.stop_reason = self._find_stop_reason(run) or event.stop_reason
        if event.stop_reason:
            metrics |= self._finish_run(event)
        is_reported = self.callbacks and metrics and run.position.step > self.start_step
        if is_reported and self._call_user_callbacks(run, metrics) and not event.stop_reason:
            event.stop_reason = "callback"
            self._finish_run(event)

    def _find_stop_reason(self, run: RunState) -> str | None:
        row_count = run.history.row_count
        has_two_epochs = self.schedule.has_epoch_rows and row_count >= 2
        if self.tol is not None and has_two_epochs and run.position.epoch_step == 0:
            previous_loss, loss = run.history.get_columns(row_count - 2)["loss"].tolist()
            if has_converged(previous_loss, loss, self.tol):
                return "tol"
        if run.best and run.best.evaluations_since >= (self.early_stopping_rounds or math.inf):
            return "early_stopping"
        return None

    def _finish_run(self, event: Event) -> Columns:
        """Log and evaluate the last steps in a copy of the run, so that resuming is unaffected."""
        metrics: Columns = {}
        if self.schedule.has_epoch_rows:
            return metrics
        run = event.final_run = event.run.copy()
        if run.history.totals:
            run.history.close_row()
            metrics |= run.history.last_means
        if event.stop_reason != "sigterm" and run.evaluated_step != run.position.step:
            metrics |= self._evaluate_run(run)
        return metrics

    def _call_user_callbacks(self, run: RunState, metrics: Columns) -> bool:
        """Return whether any of them, in any process, returned a truthy value."""
        values = {name: x.copy() if x.ndim else float(x) for name, x in metrics.items()}
        answers = [bool(function(run.position.step, dict(values))) for function in self.callbacks]
        mesh = self.train_step.objective.mesh
        return any(sharding.compute_max_over_processes(mesh, [any(answers)]))

    def _evaluate_run(self, run: RunState) -> Columns:
        """Write the output of `eval_fn` into the last row of the history, and return it."""
        if self.eval_fn is None:
            return {}
        variables, model = run.train_state.get_eval_variables(), self.train_step.objective.model
        if (
            self.train_step.is_in_place
        ):  # The next step would invalidate them for `eval_fn` and `best`.
            variables = sharding.copy_arrays(variables)
        params, model_state = model.export_variables(variables, model.frozen)
        output = self.eval_fn(params, model_state) if model.has_state else self.eval_fn(params)
        if not isinstance(output, Mapping):
            output = {} if output is None else {"eval": output}
        metrics = {self._name_column(name): _convert_metric(name, x) for name, x in output.items()}
        run.history.update_last_rows({name: x[None] for name, x in metrics.items()})
        run.evaluated_step = run.position.step
        if self.best_metric is not None:
            run.best = self._update_best(self.best_metric, run, metrics, variables)
        return metrics

    def _name_column(self, name: Any) -> str:
        """An evaluation gets `eval_` before a name that training uses."""
        reserved = ["loss", "learning_rate", *self.train_step.objective.output_type.metrics]
        reserved += ["grad_norm", "step"] if self.train_step.logs_grad_norm else []
        return f"eval_{name}" if name in reserved else str(name)

    def _update_best(
        self, name: str, run: RunState, metrics: Columns, variables: Variables
    ) -> BestEvaluation:
        value = metrics.get(self._name_column(name))
        if value is None or value.ndim:
            scalars = [name for name, x in metrics.items() if x.ndim == 0]
            raise ValueError(
                f"best_metric must be one of eval_fn's scalars {scalars}, got {name!r}"
            )
        best, sign = run.best, 1 if self.best_mode == "min" else -1
        if best is not None:
            is_first_number = math.isnan(best.value) and not np.isnan(value)
            if not (is_first_number or sign * value < sign * best.value):
                return best._replace(evaluations_since=best.evaluations_since + 1)
        return BestEvaluation(name, self.best_mode, float(value), run.position.step, 0, variables)


def _convert_metric(name: Any, value: Any) -> np.ndarray:
    try:
        return np.asarray(value, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"eval_fn must return numbers or arrays, got {value!r} for {name!r}."
        ) from error


def make_progress_bar(progress: bool | None, total: int, initial: int, unit: str) -> Any:
    if progress is None:
        is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        progress = is_interactive and jax.process_index() == 0
    return tqdm(total=total, initial=initial, unit=unit, disable=not progress)


@contextlib.contextmanager
def show_progress(progress: bool | None, schedule: Schedule, start: Position) -> Iterator[Callback]:
    def update_bar(event: Event) -> None:
        if event.has_advanced and not bar.disable:
            bar.set_postfix(loss=event.run.last_loss, refresh=False)
            bar.update(schedule.length.get_progress(event.run.position) - bar.n)

    initial = schedule.length.get_progress(start)
    with make_progress_bar(progress, schedule.length.count, initial, schedule.unit) as bar:
        yield update_bar
