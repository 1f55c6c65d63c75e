"""Several runs with different hyperparameters, trained in parallel by `fit`'s step under `vmap`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gsgd_optax.core.trees import is_key
from gsgd_optax.precision.master_weights import master_weights
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.data.chunk import Position
from gsgd_optax.training.dispatch import ChunkRunner, Hyperparams
from gsgd_optax.training.gradients import Objective
from gsgd_optax.training.history import Columns, History, MetricAverager
from gsgd_optax.training.model import FrozenArrays, Metrics, Variables
from gsgd_optax.training.result import Continuation, FitResult, make_result
from gsgd_optax.training.run_state import RunState
from gsgd_optax.training.task import Task, init_optimizer_state
from gsgd_optax.training.train_step import (
    CallOnBatch,
    Monitor,
    Status,
    TrainState,
    TrainStep,
    tolerates_nonfinite_loss,
)


class _EvaluationStep(TrainStep):
    """A step that only reports the loss of the iterate."""

    def __call__(
        self,
        optimizer: Any,
        state: TrainState,
        frozen: FrozenArrays,
        monitor: Monitor,
        call_on_batch: CallOnBatch,
        key: Any,
        ends_epoch: Any,
    ) -> tuple[TrainState, Monitor, Metrics]:
        arguments = state.get_eval_variables(), frozen, key, False
        means = call_on_batch(functools.partial(self.objective.evaluate, *arguments))[1]
        return state, monitor, {"loss": means.loss}


@dataclasses.dataclass
class ParallelRuns:
    """The compiled functions for `run_count` runs of `make_optimizer(**hyperparams)`."""

    task: Task
    objective: Objective
    make_optimizer: Callable[..., Any]
    seed: int
    run_count: int

    def __post_init__(self) -> None:
        def make_wrapped(**hyperparams: Any) -> Any:
            return master_weights(self.make_optimizer(**hyperparams))

        def init_state(variables: Variables, hyperparams: Hyperparams) -> TrainState:
            optimizer = self.make_optimizer(**hyperparams)
            return TrainState(variables, *init_optimizer_state(optimizer, variables.weights))

        init_states = jax.vmap(init_state, (None, 0), axis_size=self.run_count)
        self._init_states = CompiledFunction("init_states", init_states, None)
        self._trainer, self._evaluator = (
            ChunkRunner(step(self.objective), make_wrapped, self.task, self.seed, self.run_count)
            for step in (TrainStep, _EvaluationStep)
        )

    def train(
        self,
        variables: Variables,
        hyperparams: Hyperparams,
        epochs: int,
        on_epoch: Callable[[], Any],
    ) -> list[tuple[FitResult, float]]:
        """Return each run's result and its final loss, which is infinite if it diverged."""
        state, position = self._init_states(variables, hyperparams), Position()
        rows: list[Columns] = []
        diverged: dict[int, tuple[TrainState, Position]] = {}
        self.task.source.restart()
        for _ in range(epochs):
            new_state, end, row, status = self._run_epoch(
                self._trainer, state, hyperparams, position
            )
            for index in set(np.flatnonzero(status == Status.DIVERGED).tolist()) - diverged.keys():
                diverged[index] = _extract_run(state, index), position
            state, position = new_state, end
            rows.append(row)
            on_epoch()
        self.task.source.restart()
        losses = self._run_epoch(self._evaluator, state, hyperparams, Position())[2]["loss"][0]
        columns = {name: np.concatenate([row[name] for row in rows]) for name in (rows or [{}])[0]}

        def make_outcome(index: int) -> tuple[FitResult, float]:
            own_state, end = diverged.get(index) or (_extract_run(state, index), position)
            history = History({name: x[: end.epoch, index] for name, x in columns.items()})
            run = RunState(own_state, end, history, evaluated_step=end.step)
            continuation = Continuation(run, self.task.describe_settings(own_state))
            has_diverged = index in diverged or not np.isfinite(losses[index])
            result = make_result(self.task, continuation, "diverged" if has_diverged else "epochs")
            return result, np.inf if has_diverged else losses[index]

        return [make_outcome(index) for index in range(self.run_count)]

    def _run_epoch(
        self, runner: ChunkRunner, state: TrainState, hyperparams: Hyperparams, position: Position
    ) -> tuple[TrainState, Position, Columns, np.ndarray]:
        """Return the state and position after one epoch, its mean metrics and each run's status."""
        source, monitor, epoch = self.task.source, runner.init_monitor(), position.epoch
        finite_only = runner is self._trainer and tolerates_nonfinite_loss(state.opt_state)
        averager = MetricAverager()

        def get_chunk(position: Position) -> Any:
            step_count = (source.epoch_length or 2**31) - position.epoch_step
            chunk = source.get_chunk(position, step_count)
            if chunk is None:
                raise ValueError(f"data yielded no batch in epoch {position.epoch + 1}.")
            return chunk, range(position.step, min(chunk.end_step, position.step + step_count))

        while position.epoch == epoch:
            chunk, steps = get_chunk(position)
            state, output = runner.run_chunk(state, monitor, chunk, steps, hyperparams)
            monitor, position = output.monitor, chunk.get_position(steps.stop)
            get_chunk(position)  # Prefetches while the device computes.
            counts = chunk.sample_counts[steps.start - chunk.start.step :][: len(steps)]
            averager.add_steps(runner.unpack_metrics(output), counts, finite_only)
        return state, position, averager.pop_row(), np.asarray(monitor.status)


def _extract_run(state: TrainState, index: int) -> TrainState:
    """Return one run in host memory, because the device may have no room for the whole grid."""
    return jax.tree.map(lambda x: x[index] if is_key(x) else np.array(np.asarray(x)[index]), state)
