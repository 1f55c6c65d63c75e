"""The state that a call of `fit` starts from: new, resumed, or restored from a checkpoint."""

import functools
from typing import TYPE_CHECKING, Any

from gsgd_optax.training import optimizer_state, run_state, sharding
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.model import Variables
from gsgd_optax.training.result import FitResult
from gsgd_optax.training.run_state import RunState
from gsgd_optax.training.schedule import Schedule
from gsgd_optax.training.task import Task
from gsgd_optax.training.train_step import TrainState, init_optimizer

if TYPE_CHECKING:
    from gsgd_optax.training.checkpoints.checkpointer import Checkpointer


def start_run(
    task: Task,
    schedule: Schedule,
    variables: Variables,
    optimizer: Any,
    opt_state: Any,
    resume: FitResult | None,
    checkpointer: "Checkpointer | None",
) -> RunState:
    """Return the most advanced of the available runs, with the source at its position."""
    state = _init_state(task, variables, optimizer, opt_state)
    if resume is None and not (checkpointer and checkpointer.has_checkpoints()):
        return RunState(state)
    state_type = sharding.get_array_types(state)
    del state  # Frees its memory for the state that replaces it.

    source, resumed = task.source, resume and _resume_run(resume, state_type, task)
    restored = checkpointer and checkpointer.restore_run(state_type)
    if restored and not (resumed and resumed.position >= restored[0].position):
        run, has_same_data = restored
        continues_iterator = not schedule.is_finished(run.position)
    else:
        assert resume and resumed
        # With `epochs`, a new iterator after an exhausted one is the next epoch.
        run, continues_iterator = resumed, not schedule.length.is_in_epochs
        checksum = resume._continuation.checksum
        has_same_data = checksum is None or checksum == source.compute_checksum()
    schedule.check_not_past_end(run.position)
    if resume and source is resume._continuation.source:
        return run
    if has_same_data:
        exhausted_length = run.exhausted_length * continues_iterator
        run.position = source.seek(run.position, run.iterator_state, exhausted_length)
    else:  # A new iterator has nothing to skip.
        epoch_step = run.position.epoch_step * (source.iterator is None)
        run.position = source.seek(run.position._replace(epoch_step=epoch_step), None)
    return run


def _init_state(task: Task, variables: Variables, optimizer: Any, opt_state: Any) -> TrainState:
    init: Any = functools.partial(init_optimizer, optimizer)
    if task.mesh is None:  # Only outside jit does every state take the sharding of the weights.
        init = CompiledFunction("init_optimizer", init, None)
    state = TrainState(variables, *sharding.put_on_mesh(task.mesh, init(variables.weights)))
    state.get_traits()  # An invalid optimizer raises before loss_fn is traced.
    if opt_state is not None:
        adopted = optimizer_state.adopt_state(opt_state, state.opt_state)
        state = state._replace(opt_state=sharding.put_like(task.mesh, adopted, state.opt_state))
    return state.replace_mutable(task.objective.match_mutable_type(variables.mutable))


def _resume_run(resume: FitResult, state_type: TrainState, task: Task) -> RunState:
    """Return a run that shares the device arrays of `resume`."""
    run_state.check_same_settings(
        resume._continuation.settings,
        task.describe_settings(state_type),
        "resume does not match this call",
        "start a new run from resume.params",
    )
    run = resume._continuation.run.copy()
    run.train_state = sharding.put_like(task.mesh, run.train_state, state_type)
    if run.best is not None:
        variables = sharding.put_like(task.mesh, run.best.variables, state_type.variables)
        run.best = run.best._replace(variables=variables)
    return run
