"""Several runs with different hyperparameters: `fit`'s step under `vmap`, in `fit`'s loop."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.core.trees import Tree, is_key
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.data.chunk import BatchSource
from gsgd_optax.training.divergence import DivergenceRule
from gsgd_optax.training.history import History
from gsgd_optax.training.loop import Callback, Event, TrainingLoop
from gsgd_optax.training.model import Variables
from gsgd_optax.training.objective import ModelOutput, Objective
from gsgd_optax.training.result import FitResult, make_result
from gsgd_optax.training.run_state import RunState
from gsgd_optax.training.schedule import EACH_EPOCH, Schedule
from gsgd_optax.training.signals import SignalHandler
from gsgd_optax.training.train_step import StepRecord, TrainState, TrainStep, init_optimizer


@dataclasses.dataclass(frozen=True)
class _ParallelStep(TrainStep):
    """The state and the metrics have an axis of runs. `optimizer` takes `hyperparams` by name."""

    hyperparams: Any = None

    def run_model(self, state: TrainState, key: Any, batch: Tree) -> ModelOutput:
        return jax.vmap(super().run_model, (0, None, None))(state, key, batch)

    def run_optimizer(self, state: TrainState, output: ModelOutput, *arguments: Any) -> Any:
        def update_run(state: TrainState, output: ModelOutput, values: dict[str, Any]) -> Any:
            step = TrainStep(self.objective, self.optimizer(**values))
            return step.run_optimizer(state, output, *arguments)

        state, record = jax.vmap(update_run)(state, output, self.hyperparams)
        return state, record._replace(weight=record.weight[0])


class _FinalLossStep(_ParallelStep):
    """Reports each run's loss at its `eval_params`, and leaves the state unchanged."""

    def run_model(self, state: TrainState, key: Any, batch: Tree) -> ModelOutput:
        variables = jax.vmap(TrainState.get_eval_variables)(state)
        return super().run_model(state._replace(variables=variables), key, batch)

    def run_optimizer(self, state: TrainState, output: ModelOutput, *_: Any) -> Any:
        return state, StepRecord({"loss": output.loss}, output.weight[0])


def train_parallel_runs(
    objective: Objective,
    source: BatchSource,
    variables: Variables,
    make_optimizer: Callable[..., Any],
    run_count: int,
    hyperparams: dict[str, np.ndarray],
    epochs: int,
    on_epoch: Callable[[], Any],
) -> list[tuple[FitResult, float]]:
    """Return each run's result and its final loss, which is infinite if it diverged."""

    def init_state(variables: Variables, values: dict[str, Any]) -> TrainState:
        state = TrainState(variables, *init_optimizer(make_optimizer(**values), variables.weights))
        return state.reset_eval_mutable()

    hyperparams = jax.tree.map(jnp.asarray, hyperparams)
    init_states = jax.vmap(init_state, (None, 0), axis_size=run_count)
    run = RunState(CompiledFunction("init_states", init_states)(variables, hyperparams))
    previous = dataclasses.replace(run)
    diverged: dict[int, RunState] = {}
    rule = DivergenceRule(_extract_run(run, 0), None)

    def keep_diverged_runs(event: Event) -> None:
        nonlocal previous
        if event.is_due(EACH_EPOCH):
            has_diverged = rule.find_diverged_runs(run.train_state, run.history.last_means["loss"])
            for index in set(np.flatnonzero(has_diverged).tolist()) - diverged.keys():
                diverged[index] = _extract_run(previous, index)
            previous = dataclasses.replace(run)
            on_epoch()

    def run_epochs(run: RunState, step: TrainStep, count: int, callback: Callback | None) -> None:
        source.restart_reading()
        signals = SignalHandler(handles_sigterm=False)
        loop = TrainingLoop(run, source, step, Schedule(count), [EACH_EPOCH], None, signals)
        loop.finite_only = rule.traits.tolerates_nonfinite_loss and step.optimizer is not None
        if loop.run_until_stopped([callback]).stop_reason == "data_exhausted":
            raise ValueError(f"data yielded no batch in epoch {run.position.epoch + 1}.")

    step = _ParallelStep(objective, make_optimizer, hyperparams=hyperparams)
    run_epochs(run, step, epochs, keep_diverged_runs)
    evaluation = RunState(run.train_state)
    run_epochs(evaluation, _FinalLossStep(objective, optimizer=None), 1, None)
    outcomes = []
    for index, loss in enumerate(evaluation.history.last_means["loss"]):
        own_run = diverged.get(index) or _extract_run(run, index)
        has_diverged = index in diverged or not np.isfinite(loss)
        stop_reason = "diverged" if has_diverged else "epochs"
        result = make_result(objective.model, source, own_run, own_run, stop_reason)
        outcomes.append((result, np.inf if has_diverged else loss))
    return outcomes


def _extract_run(run: RunState, index: int) -> RunState:
    """Return one run in host memory, because the device may have no room for all."""
    state = jax.tree.map(
        lambda x: x[index] if is_key(x) else np.array(np.asarray(x)[index]), run.train_state
    )
    history, epoch = History(), run.position.epoch
    if epoch:
        history = History({n: x[:epoch, index] for n, x in run.history.get_columns().items()})
    return RunState(state, run.position, history, evaluated_step=run.position.step)
