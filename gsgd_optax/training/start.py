"""The state that a call of `fit` starts from: new, resumed, or restored from a checkpoint."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from gsgd_optax.core import trees
from gsgd_optax.training import optimizer_state, run_state, sharding
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.data.chunk import BatchSource
from gsgd_optax.training.model import Variables
from gsgd_optax.training.objective import Objective
from gsgd_optax.training.result import FitResult
from gsgd_optax.training.run_state import RunState
from gsgd_optax.training.schedule import Schedule
from gsgd_optax.training.train_step import TrainState, init_optimizer

if TYPE_CHECKING:
    from gsgd_optax.training.checkpoints.checkpointer import Checkpointer

_MIN_DONATED_BYTES = 2**10


def init_run(
    trace_loss: Callable[[trees.Tree], Objective],
    source: BatchSource,
    variables: Variables,
    optimizer: Any,
    opt_state: Any,
) -> tuple[Objective, RunState]:
    """Return the traced loss and the run before its first step. `opt_state` is the user's."""
    init: Any = functools.partial(init_optimizer, optimizer)
    if source.mesh is None:  # Only outside jit does every state take the sharding of the weights.
        init = CompiledFunction("init_optimizer", init)
    state = TrainState(variables, *sharding.put_on_mesh(source.mesh, init(variables.weights)))
    state.get_traits()  # An invalid optimizer raises before loss_fn is traced.
    if opt_state is not None:
        adopted = optimizer_state.adopt_state(opt_state, state.opt_state, source.mesh)
        state = state._replace(opt_state=adopted)
    objective = trace_loss(source.get_batch_type())
    state = state._replace(variables=objective.match_mutable_type(variables))
    return objective, RunState(state.reset_eval_mutable())


def continue_run(
    state_type: TrainState,
    source: BatchSource,
    schedule: Schedule,
    resume: FitResult | None,
    checkpointer: "Checkpointer | None",
) -> RunState:
    """Return the more advanced of `resume` and the checkpoint, with `source` at its position."""
    resumed = resume and _resume_run(resume, state_type, source)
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
        run.position = source.seek_position(run.position, run.iterator_state, exhausted_length)
    else:  # A new iterator has nothing to skip.
        epoch_step = run.position.epoch_step * (source.iterator is None)
        run.position = source.seek_position(run.position._replace(epoch_step=epoch_step), None)
    return run


def _resume_run(resume: FitResult, state_type: TrainState, source: BatchSource) -> RunState:
    """Return a run that shares the device arrays of `resume`."""
    run_state.check_same_settings(
        resume._continuation.settings,
        run_state.describe_settings(source, state_type),
        "resume does not match this call",
        "start a new run from resume.params",
    )
    run = resume._continuation.run.copy()
    run.train_state = sharding.put_like(source.mesh, run.train_state, state_type)
    if run.best is not None:
        variables = sharding.put_like(source.mesh, run.best.variables, state_type.variables)
        run.best = run.best._replace(variables=variables)
    return run


def find_buffer_addresses(tree: trees.Tree) -> set[int]:
    """Keys and small arrays have none, so `separate_buffers` always copies them."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and not trees.is_key(x))
    shards = (s for x in arrays if x.nbytes >= _MIN_DONATED_BYTES for s in x.addressable_shards)
    return {shard.data.unsafe_buffer_pointer() for shard in shards}


def separate_buffers(run: RunState, protected_addresses: set[int]) -> None:
    """Make the state safe to donate: copy each array that is protected or occurs twice."""
    leaves, structure = trees.flatten(run.train_state)
    del run.train_state  # An array that nothing else holds is then freed as soon as it is copied.
    for index, x in enumerate(leaves):
        addresses = find_buffer_addresses(x)
        if not addresses or addresses & protected_addresses:
            leaves[index] = jax.block_until_ready(sharding.copy_arrays(x))
        protected_addresses |= addresses
    run.train_state = structure.unflatten(leaves)
