"""Several runs with different hyperparameters: `fit`'s step under `vmap`, in `fit`'s loop."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.core.trees import is_key
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.divergence import DivergenceRule
from gsgd_optax.training.history import History
from gsgd_optax.training.loop import Callback, Event, TrainingLoop
from gsgd_optax.training.model import Variables
from gsgd_optax.training.result import FitResult, make_result
from gsgd_optax.training.run_state import RunState
from gsgd_optax.training.schedule import EACH_EPOCH, Interval, Schedule
from gsgd_optax.training.signals import SignalHandler
from gsgd_optax.training.task import Task
from gsgd_optax.training.train_step import StepRecord, TrainState, TrainStep, init_optimizer


@dataclasses.dataclass(frozen=True)
class _ParallelStep(TrainStep):
    """The state and the metrics have an axis of runs. `optimizer` takes `hyperparams` by name."""

    hyperparams: Any = None
    only_evaluates: bool = False
    is_separable = False

    def __call__(self, state: TrainState, *arguments: Any) -> tuple[TrainState, StepRecord]:
        frozen, key, call_on_batch, _ = arguments

        def take_step(state: TrainState, values: dict[str, Any]) -> tuple[TrainState, StepRecord]:
            if not self.only_evaluates:
                return TrainStep(self.objective, self.optimizer(**values))(state, *arguments)
            variables = state.get_eval_variables()
            output = call_on_batch(
                lambda x: self.objective.evaluate(variables, frozen, key, False, x)
            )
            return state, StepRecord({"loss": output.loss}, output.weight)

        state, record = jax.vmap(take_step)(state, self.hyperparams)
        return state, record._replace(weight=record.weight[0])


def train_parallel_runs(
    task: Task,
    variables: Variables,
    make_optimizer: Callable[..., Any],
    hyperparams: dict[str, np.ndarray],
    run_count: int,
    epochs: int,
    on_epoch: Callable[[], Any],
) -> list[tuple[FitResult, float]]:
    """Return each run's result and its final loss, which is infinite if it diverged."""

    def init_state(variables: Variables, values: dict[str, Any]) -> TrainState:
        state = TrainState(variables, *init_optimizer(make_optimizer(**values), variables.weights))
        return state.replace_mutable(variables.mutable)

    def extract_run(run: RunState, index: int) -> RunState:
        """Return one run in host memory, because the device may have no room for all."""
        state = jax.tree.map(
            lambda x: x[index] if is_key(x) else np.array(np.asarray(x)[index]), run.train_state
        )
        columns = run.history.get_columns() if run.position.step else {}
        history = History(
            {"loss": []} | {n: x[: run.position.epoch, index] for n, x in columns.items()}
        )
        return RunState(state, run.position, history, evaluated_step=run.position.step)

    hyperparams = jax.tree.map(jnp.asarray, hyperparams)
    init_states = jax.vmap(init_state, (None, 0), axis_size=run_count)
    run = RunState(CompiledFunction("init_states", init_states, None)(variables, hyperparams))
    previous = dataclasses.replace(run)
    diverged: dict[int, RunState] = {}
    rule = DivergenceRule(extract_run(run, 0), None)

    def keep_diverged_runs(event: Event) -> None:
        nonlocal previous
        if event.is_due(EACH_EPOCH):
            has_diverged = rule.find_diverged_runs(run.train_state, run.history.last_means["loss"])
            for index in set(np.flatnonzero(has_diverged).tolist()) - diverged.keys():
                diverged[index] = extract_run(previous, index)
            previous = dataclasses.replace(run)
            on_epoch()

    def run_epochs(
        run: RunState, count: int, only_evaluates: bool, callbacks: list[Callback]
    ) -> None:
        step = _ParallelStep(
            task.objective, make_optimizer, hyperparams=hyperparams, only_evaluates=only_evaluates
        )
        schedule = Schedule(Interval(count, is_in_epochs=True), EACH_EPOCH, None, None)
        task.source.restart()
        loop = TrainingLoop(run, task, step, schedule, [EACH_EPOCH], None, SignalHandler(False))
        loop.finite_only = rule.traits.tolerates_nonfinite_loss and not only_evaluates
        if loop.run_until_stopped(callbacks).stop_reason == "data_exhausted":
            raise ValueError(f"data yielded no batch in epoch {run.position.epoch + 1}.")

    run_epochs(run, epochs, False, [keep_diverged_runs])
    evaluation = RunState(run.train_state)
    run_epochs(evaluation, 1, True, [])
    outcomes = []
    for index, loss in enumerate(evaluation.history.last_means["loss"]):
        own_run = diverged.get(index) or extract_run(run, index)
        has_diverged = index in diverged or not np.isfinite(loss)
        result = make_result(task, own_run, own_run, "diverged" if has_diverged else "epochs")
        outcomes.append((result, np.inf if has_diverged else loss))
    return outcomes
