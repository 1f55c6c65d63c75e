"""The host side of `fit`: logging, evaluation, saving and stopping between steps."""

import contextlib
import dataclasses
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from gsgd_optax.core import trees
from gsgd_optax.training import sharding
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.data.chunk import Position
from gsgd_optax.training.data.stream_source import StreamSource
from gsgd_optax.training.dispatch import ChunkRunner
from gsgd_optax.training.evaluation import Evaluator
from gsgd_optax.training.executor import Executor
from gsgd_optax.training.result import Continuation, DivergenceError, FitResult, make_result
from gsgd_optax.training.run_state import RunState
from gsgd_optax.training.schedule import EACH_EPOCH, Interval, Schedule
from gsgd_optax.training.segments import SegmentRunner
from gsgd_optax.training.signals import SignalHandler
from gsgd_optax.training.task import Task
from gsgd_optax.training.train_step import Status, has_converged

if TYPE_CHECKING:
    from gsgd_optax.training.checkpoints.checkpointer import Checkpointer

Callback = Callable[[int, dict[str, Any]], Any]


def make_progress_bar(progress: bool | None, total: int, initial: int, unit: str) -> Any:
    if progress is None:
        is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        progress = is_interactive and jax.process_index() == 0
    return tqdm(total=total, initial=initial, unit=unit, disable=not progress)


@dataclasses.dataclass
class TrainingLoop:
    """One call of `fit`, after its arguments have been checked."""

    run: RunState
    task: Task
    runner: ChunkRunner
    schedule: Schedule
    evaluator: Evaluator
    callbacks: Sequence[Callback]
    tol: float | None
    checkpointer: "Checkpointer | None"

    def __post_init__(self) -> None:
        self.source, self.mesh = self.task.source, self.task.mesh
        self._signals = SignalHandler(handles_sigterm=self.checkpointer is not None)
        arguments = self.run, self.runner, self.source, self._signals, self.schedule.has_epoch_rows
        self._executor = Executor(*arguments)
        has_host_tol = self.tol is not None and self.runner.train_step.tol is None
        self._segments = SegmentRunner(
            self._executor,
            self.task,
            self.schedule,
            self._signals,
            bool(self.callbacks) or has_host_tol,
        )
        self._has_diverged = False
        self._reported: RunState | None = None
        self._count_nonfinite = CompiledFunction("count_nonfinite", _count_nonfinite, self.mesh)
        self._initial_nonfinite_count = self._count_nonfinite_weights()

    def train(self, progress: bool | None) -> FitResult:
        try:
            with self._signals:
                try:
                    stop_reason = self._train_until_stop(progress)
                    self._save_checkpoint(wait=True)
                    result = self._make_result(stop_reason)
                except BaseException as error:
                    self._attach_result(error)
                    raise
        finally:
            if self._signals.is_terminating:
                signal.raise_signal(signal.SIGTERM)
        return result

    def _train_until_stop(self, progress: bool | None) -> str:
        run, length = self.run, self.schedule.length
        self._segments.prefetch_chunk(run.position)
        stop_reason = self._get_stop_reason()
        if stop_reason is not None:
            self._report_final_row(stop_reason)
        done = length.get_progress(run.position)
        with make_progress_bar(progress, length.count, done, self.schedule.unit) as bar:
            while stop_reason is None:
                start_step = run.position.step
                self._segments.run_segment(run.position)
                stop_reason = self._handle_events(has_advanced=run.position.step > start_step)
                if not bar.disable:
                    bar.set_postfix(loss=run.averager.last_loss, refresh=False)
                    bar.update(length.get_progress(run.position) - bar.n)
        return stop_reason

    def _handle_events(self, has_advanced: bool) -> str | None:
        """Log, evaluate and save as far as these are due. Return the reason to stop, if any."""
        run, schedule = self.run, self.schedule
        if self._executor.status == Status.DIVERGED:
            self._raise_divergence(self._executor.failed_position, self._executor.failed_loss)
        metrics: dict[str, Any] = {}
        is_evaluation_due = has_advanced and self._is_due(schedule.evaluation)
        if is_evaluation_due or (has_advanced and self._is_due(schedule.log)):
            run.close_row(with_step=True)
            metrics = self._get_train_metrics(run)
        if is_evaluation_due:
            metrics |= self.evaluator.evaluate(run)
        stop_reason = self._get_stop_reason()
        if stop_reason is not None:
            metrics |= self._report_final_row(stop_reason)
        if metrics and self._call_callbacks(metrics) and stop_reason is None:
            stop_reason = "callback"
            self._report_final_row(stop_reason)
        if self._is_due(schedule.checkpoint):
            self._save_checkpoint(wait=False)
        elif self.checkpointer is not None:
            self.checkpointer.check_for_errors()
        return stop_reason

    def _is_due(self, interval: Interval | None) -> bool:
        return interval is not None and interval.is_due(self.run.position)

    def _get_stop_reason(self) -> str | None:
        run, status = self.run, self._executor.status
        if status in (Status.TOL, Status.GRAD_TOL):
            return status.name.lower()
        if self.tol is not None and self.schedule.has_epoch_rows and self._is_due(EACH_EPOCH):
            losses = run.history.get_columns(max(0, run.history.row_count - 2))["loss"].tolist()
            if len(losses) == 2 and has_converged(losses[0], losses[1], self.tol):
                return "tol"
        if self.evaluator.options.should_stop_early(run.best):
            return "early_stopping"
        if self.schedule.is_finished(run.position):
            return f"{self.schedule.unit}s"
        if not self._segments.has_data:
            return "data_exhausted"
        return "sigterm" if self._segments.is_terminating else None

    def _report_final_row(self, stop_reason: str) -> dict[str, Any]:
        """Log and evaluate the last steps in a copy of the run, so that resuming is unaffected."""
        self._check_weights()
        if self.schedule.has_epoch_rows:
            return {}
        reported = self._reported = self.run.copy()
        has_new_row = bool(reported.averager.totals)
        reported.close_row(with_step=True)
        metrics = self._get_train_metrics(reported) if has_new_row else {}
        if stop_reason != "sigterm" and reported.evaluated_step != reported.position.step:
            metrics |= self.evaluator.evaluate(reported)
        return metrics

    def _get_train_metrics(self, run: RunState) -> dict[str, Any]:
        row = run.history.get_last_row() if self.callbacks else {}
        return {name: row[name] for name in self.runner.metric_names if name in row}

    def _call_callbacks(self, metrics: dict[str, Any]) -> bool:
        """Return whether any callback, in any process, asked to stop."""
        if not self.callbacks:
            return False
        values = {name: x.copy() if x.ndim else float(x) for name, x in metrics.items()}
        answers = [bool(call(self.run.position.step, dict(values))) for call in self.callbacks]
        return bool(sharding.compute_max_over_processes(self.mesh, [any(answers)])[0])

    def _count_nonfinite_weights(self) -> int:
        """A donated step cannot compare its weights with the previous ones, so the host does."""
        if not self.runner.train_step.is_in_place:
            return 0
        return int(self._count_nonfinite(self.run.train_state.variables.weights))

    def _check_weights(self) -> None:
        if self._count_nonfinite_weights() > self._initial_nonfinite_count:
            step, epoch, epoch_step = self.run.position
            previous = Position(step - 1, epoch - (epoch_step == 0))
            self._raise_divergence(previous, self.run.averager.last_loss)

    def _raise_divergence(self, position: Position, loss: float) -> None:
        """`position` is that before the step whose loss, gradient or update was not finite."""
        self._has_diverged = True
        raise DivergenceError(
            f"Training diverged in epoch {position.epoch + 1}, at step {position.step + 1} (loss "
            f"{loss}). Check the data for NaN and the loss for overflow, or lower the learning "
            "rate or clip the gradients, if the optimizer has those options."
        )

    def _save_checkpoint(self, wait: bool) -> None:
        if self.checkpointer is not None:
            self._check_weights()
            self._update_iterator_state()
            with self._signals.defer_interrupt():
                self.checkpointer.save(self.run)
                if wait:
                    self.checkpointer.wait_until_saved()

    def _update_iterator_state(self) -> None:
        if isinstance(self.source, StreamSource):
            self.run.iterator_state = self.source.get_iterator_state(self.run.position)

    def _make_result(self, stop_reason: str) -> FitResult:
        self._update_iterator_state()
        continuation = Continuation(self.run, self.task.describe_settings(self.run.train_state))
        if isinstance(self.source, StreamSource) and self.source.iterator is not None:
            continuation = continuation._replace(source=self.source)
        return make_result(self.task, continuation, stop_reason, self._reported)

    def _attach_result(self, error: BaseException) -> None:
        """Set `error.result`, and save the run unless that would store a diverging state."""
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._executor.wait_for_steps()
        if not self._executor.is_consistent:
            vars(error)["result"] = None
            error.add_note("The device failed during an in-place step, so .result is None.")
            return
        has_diverged = self._has_diverged or self._executor.status == Status.DIVERGED
        is_interrupt = isinstance(error, KeyboardInterrupt)
        rolls_back = has_diverged or is_interrupt
        is_at_epoch_start = rolls_back and self._executor.discard_partial_epoch()
        if self._reported is None and not self.schedule.has_epoch_rows:
            self._reported = self.run.copy()
            self._reported.close_row(with_step=True)
        stop_reason = "diverged" if has_diverged else "interrupted" if is_interrupt else "error"
        vars(error)["result"] = self._make_result(stop_reason)
        if not is_interrupt:
            error.add_note(
                f"This exception's .result holds the run after step {self.run.position.step}."
            )
        if is_at_epoch_start or not has_diverged:
            try:
                self._save_checkpoint(wait=True)
            except Exception as save_error:
                error.add_note(f"The final checkpoint was not saved: {save_error!r}")


def _count_nonfinite(weights: Any) -> jax.Array:
    """Count the leaves with a non-finite entry. A sum, unlike `isfinite`, needs no memory."""
    sums = [jnp.sum(x, dtype=trees.get_working_dtype(x)) for x in jax.tree.leaves(weights)]
    return jnp.sum(jnp.stack([~jnp.isfinite(x) for x in sums]))
