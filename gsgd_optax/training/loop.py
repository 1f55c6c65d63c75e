"""The training loop: it dispatches steps, detects divergence, and calls the callbacks."""

import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gsgd_optax.training import sharding
from gsgd_optax.training.data.chunk import BatchChunk, BatchSource, Position
from gsgd_optax.training.dispatch import Dispatcher, PackedRecords
from gsgd_optax.training.divergence import DivergenceRule, make_divergence_error
from gsgd_optax.training.result import DivergenceError
from gsgd_optax.training.run_state import RunState
from gsgd_optax.training.schedule import Interval, Schedule
from gsgd_optax.training.signals import ReadTimeout, SignalHandler
from gsgd_optax.training.train_step import Convergence, StepRecord, TrainState, TrainStep

# With nothing else due, the callbacks are called about this often.
SEGMENT_SECONDS = 0.5
_MAX_SEGMENT_GROWTH = 32


@dataclasses.dataclass
class Event:
    """What each callback receives, in turn, while no step is running.

    Attributes:
        has_advanced: Whether there were steps since the previous event.
        stop_reason: A callback sets it to end the run.
        final_run: At the end, `run` with the last row and evaluation that a longer run lacks.
    """

    run: RunState
    has_advanced: bool
    stop_reason: str | None
    final_run: RunState | None = None

    def is_due(self, interval: Interval | None) -> bool:
        return self.has_advanced and interval is not None and interval.is_due(self.run.position)


Callback = Callable[[Event], None]


class _Dispatch(NamedTuple):
    """Steps that were started, and the results that they will have."""

    chunk: BatchChunk
    steps: range
    state: TrainState
    records: PackedRecords
    check_weights: Callable[[], bool] | None


class TrainingLoop:
    """Advances `run` in segments, each up to the next of `intervals`.

    A segment is a series of dispatches. Each is started before the previous one is added to `run`,
    so that the device does not wait for the host.

    Attributes:
        finite_only: Whether non-finite metrics are left out of the history's means.
    """

    def __init__(
        self,
        run: RunState,
        source: BatchSource,
        step: TrainStep,
        schedule: Schedule,
        intervals: Iterable[Interval | None],
        rule: DivergenceRule | None,
        signals: SignalHandler,
    ) -> None:
        self._run, self._source, self._step, self._mesh = run, source, step, step.objective.mesh
        self._schedule, self._rule, self._signals = schedule, rule, signals
        self.finite_only = rule is not None and rule.traits.tolerates_nonfinite_loss
        self._intervals = [schedule.length, *filter(None, intervals)]
        self._dispatcher = Dispatcher(step, source)
        self._pending: collections.deque[_Dispatch] = collections.deque()
        self._max_step_count, self._has_data = 1, True
        self._convergence = Convergence.NONE
        self._failure: Exception | None = None
        self._epoch_start: tuple[TrainState, Position, int] | None = None
        self._remember_epoch_start()

    def run_until_stopped(self, callbacks: Sequence[Callback | None]) -> Event:
        """Run until an event has a reason to stop, and return that event."""
        run, previous_step = self._run, self._run.position.step
        self._prefetch_chunk()
        while True:
            # All processes take the same number of steps, and stop if any of them got SIGTERM.
            self._max_step_count, is_terminating = sharding.compute_max_over_processes(
                self._mesh, [self._max_step_count, self._signals.is_terminating]
            )
            stop_reason = self._get_stop_reason() or ("sigterm" if is_terminating else None)
            run.iterator_state = self._source.get_iterator_state(run.position)
            event = Event(run, run.position.step > previous_step, stop_reason)
            for callback in filter(None, callbacks):
                callback(event)
            if event.stop_reason is not None:
                return event
            previous_step = run.position.step
            self._run_segment()
            if self._failure is not None:
                raise self._failure

    def recover_run(self, error: BaseException) -> tuple[Event | None, bool]:
        """Make the run consistent after `error`.

        Returns:
            The last event, or None if the run's arrays are lost; and whether they are finite.
        """
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._finish_segment()
        if self._pending and self._step.is_in_place:
            return None, False
        run, has_diverged = self._run, isinstance(self._failure, DivergenceError)
        run.iterator_state = self._source.get_iterator_state(run.position)
        stop_reason = "error"
        if has_diverged or isinstance(error, KeyboardInterrupt):
            stop_reason = "diverged" if has_diverged else "interrupted"
            if self._epoch_start is not None:
                run.train_state, run.position, row_count = self._epoch_start
                run.history.truncate_rows(row_count)
        final_run = run.copy()
        if not self._schedule.has_epoch_rows:
            final_run.history.close_row()
        is_finite = not has_diverged or self._epoch_start is not None
        return Event(run, False, stop_reason, final_run), is_finite

    def _get_stop_reason(self) -> str | None:
        if self._convergence:
            return self._convergence.name.lower()
        if self._schedule.is_finished(self._run.position):
            return f"{self._schedule.unit}s"
        return None if self._has_data else "data_exhausted"

    def _run_segment(self) -> None:
        start, start_time = self._run.position, time.perf_counter()
        end_step = start.step + self._count_segment_steps(start)
        position = start
        while position.step < end_step and not (self._failure or self._convergence):
            chunk = self._read_chunk(self._source.get_chunk, position, end_step - position.step)
            if chunk is None:
                break
            steps = range(position.step, min(end_step, chunk.end_step))
            with self._signals.defer_interrupt():
                self._pending.append(self._dispatch_steps(chunk, steps))
            # The next steps start before these end, unless these may meet a tolerance.
            self._record_pending(keep_count=0 if self._step.has_tolerance else 1)
            position = self._get_next_position()
            ends_stream_epoch = position.epoch_step == 0 and self._source.epoch_length is None
            if ends_stream_epoch and self._schedule.length.is_in_epochs:
                break  # The end of a stream's epoch was not known in advance.
        self._prefetch_chunk()
        self._finish_segment()
        steps_per_second = (position.step - start.step) / (time.perf_counter() - start_time)
        limit = self._max_step_count * _MAX_SEGMENT_GROWTH
        self._max_step_count = max(1, min(int(steps_per_second * SEGMENT_SECONDS), limit))

    def _count_segment_steps(self, position: Position) -> int:
        epoch_length = self._source.epoch_length
        counts = [x.count_steps_until_due(position, epoch_length) for x in self._intervals]
        count = min(filter(None, [self._max_step_count, *counts]))
        if self._schedule.has_epoch_rows and epoch_length is not None:
            return position.round_to_epoch_end(count, epoch_length)
        return count

    def _get_next_position(self) -> Position:
        if not self._pending:
            return self._run.position
        return self._pending[-1].chunk.get_position(self._pending[-1].steps.stop)

    def _read_chunk(self, read: Callable[..., Any], position: Position, count: int) -> Any:
        """Return None at the end of the data, and after SIGTERM."""
        read = functools.partial(read, position, count)
        is_shared = sharding.is_multi_process(self._mesh)  # Then no process may stop by itself.
        try:
            chunk = read() if is_shared else self._signals.call_with_timeout(read)
        except ReadTimeout:
            return None
        self._has_data = bool(chunk)
        return chunk

    def _prefetch_chunk(self) -> None:
        position = self._get_next_position()
        if self._has_data and not self._schedule.is_finished(position):
            count = self._count_segment_steps(position)
            self._read_chunk(self._source.prefetch_chunk, position, count)

    def _dispatch_steps(self, chunk: BatchChunk, steps: range) -> _Dispatch:
        state = self._pending[-1].state if self._pending else self._run.train_state
        last_loss = self._run.last_loss if self._step.has_tolerance else None
        state, records = self._dispatcher.start_steps(state, chunk, steps, last_loss)
        rule = None if self._step.is_in_place else self._rule
        check_weights = rule.start_weight_check(state) if rule else None
        return _Dispatch(chunk, steps, state, records, check_weights)

    def _finish_segment(self) -> None:
        """Wait for all steps. The weights of an in-place step can be checked only now."""
        self._record_pending(keep_count=0)
        run, rule = self._run, self._rule if self._step.is_in_place else None
        if rule and not self._failure and not rule.start_weight_check(run.train_state)():
            step, epoch, epoch_step = run.position
            previous = Position(step - 1, epoch - (epoch_step == 0))
            self._failure = make_divergence_error(previous, run.last_loss)

    def _record_pending(self, keep_count: int) -> None:
        while len(self._pending) > (0 if self._failure else keep_count):
            dispatch = self._pending[0]
            dispatch.records.rows.block_until_ready()  # Ctrl-C is not deferred while it waits.
            with self._signals.defer_interrupt():
                self._record_dispatch(self._pending.popleft())

    def _record_dispatch(self, dispatch: _Dispatch) -> None:
        """Add the steps to the run. If one diverges, add those before it where possible."""
        chunk, steps = dispatch.chunk, dispatch.steps
        record = dispatch.records.unpack_records(steps.start - chunk.start.step, len(steps))
        start = chunk.get_position(steps.start)
        failure = _check_batch_weights(record, start)
        if failure is None and self._rule:
            failure = self._rule.check_steps(
                record, start, chunk.epoch_length, dispatch.check_weights
            )
        if failure is None or self._step.is_in_place:
            self._failure = self._failure or failure
            self._add_steps(dispatch.state, record, start, chunk.epoch_length)
            return
        self._pending.clear()
        if len(steps) == 1:
            self._failure = failure
        for step in steps:  # Repeat the steps one at a time, up to the one that fails.
            if not (self._failure or self._convergence):
                self._record_dispatch(self._dispatch_steps(chunk, range(step, step + 1)))

    def _add_steps(
        self, state: TrainState, record: StepRecord, start: Position, epoch_length: int
    ) -> None:
        run, count = self._run, len(record.weight)
        if record.convergence is not None:
            self._convergence = Convergence(int(record.convergence[-1]))
            # The state is that before the step whose gradient met grad_tol.
            is_unapplied = self._convergence == Convergence.GRAD_TOL
            count -= is_unapplied and not state.get_traits().rejects_nonfinite_steps
        run.train_state, run.position = state, start.advance_steps(count, epoch_length)
        if count == 0:
            return
        metrics = {name: x[:count] for name, x in record.metrics.items()}
        if not self._step.logs_grad_norm:
            metrics.pop("grad_norm", None)
        offsets = np.arange(1, count + 1)
        if self._schedule.has_epoch_rows:
            ends_row = (start.epoch_step + offsets) % epoch_length == 0
        else:
            metrics["step"] = start.step + offsets
            ends_row = metrics["step"] % self._schedule.log.count == 0
        run.history.add_steps(metrics, record.weight[:count], ends_row, self.finite_only)
        run.last_loss = float(metrics["loss"].flat[-1])
        if run.position.epoch > start.epoch:
            run.exhausted_length = 0 if self._source.iterator is None else epoch_length
        self._remember_epoch_start()

    def _remember_epoch_start(self) -> None:
        run = self._run
        is_kept = self._schedule.has_epoch_rows and self._source.epoch_length
        if is_kept and not self._step.is_in_place and run.position.epoch_step == 0:
            self._epoch_start = run.train_state, run.position, run.history.row_count


def _check_batch_weights(record: StepRecord, start: Position) -> Exception | None:
    is_invalid = np.isnan(record.weight)
    if not is_invalid.any():
        return None
    return ValueError(
        f"batch_weight returned a negative or non-finite number at step "
        f"{start.step + is_invalid.argmax() + 1}: return a count, such as mask.sum()."
    )
