"""The state that a call of `fit` starts from: new, resumed, or restored from a checkpoint."""

from typing import TYPE_CHECKING, Any

import jax

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training import run_state, sharding
from gsgd_optax.training.data.stream_source import StreamSource
from gsgd_optax.training.result import FitResult
from gsgd_optax.training.run_state import RunState
from gsgd_optax.training.task import Task
from gsgd_optax.training.train_step import TrainState

if TYPE_CHECKING:
    from gsgd_optax.training.checkpoints.checkpointer import Checkpointer

_MIN_DONATED_BYTES = 2**10


def find_live_source(
    resume: FitResult | None, data: Any, seed: int, accumulation_steps: int
) -> StreamSource | None:
    """Return the source of `resume` if `data` is the iterator that it has been reading."""
    source = resume and resume._continuation.source
    settings = {"seed": seed, "accumulation_steps": accumulation_steps}
    return source if source and source.iterator is data and source.settings == settings else None


def find_previous_run(
    task: Task,
    state_type: TrainState,
    resume: FitResult | None,
    checkpointer: "Checkpointer | None",
) -> RunState | None:
    """Return the most advanced of the available runs, and move a stream to its position."""
    source = task.source
    resumed = resume and _resume_run(resume, state_type, task)
    restored = checkpointer and checkpointer.restore(state_type)
    previous_source = resume and resume._continuation.source
    if checkpointer and restored and (not resumed or restored.position > resumed.position):
        run, has_same_data = restored, checkpointer.has_same_data
    elif resumed:
        run = resumed
        has_same_data = not previous_source or (
            previous_source.compute_checksum() == source.compute_checksum()
        )
    else:
        return None

    if isinstance(source, StreamSource) and source is not previous_source:
        if not has_same_data:
            run.iterator_state = None
            if source.iterator is not None:  # A new iterator has nothing to skip.
                run.position = run.position._replace(epoch_step=0)
        source.seek(run.position, run.iterator_state)
        had_ended = run is restored and has_same_data and run.position.epoch_step == 0
        source.is_exhausted = had_ended and source.iterator is not None
    return run


def find_buffer_addresses(tree: Tree) -> set[int]:
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and _is_large(x))
    return {shard.data.unsafe_buffer_pointer() for x in arrays for shard in x.addressable_shards}


def separate_buffers(run: RunState, protected_addresses: set[int]) -> None:
    """Make the state safe to donate: copy each leaf that is protected or that occurs twice."""
    leaves, structure = trees.flatten(run.train_state)
    del run.train_state  # If the caller does not hold a leaf, it is freed once it is copied.
    for index, x in enumerate(leaves):
        addresses = find_buffer_addresses(x)
        if not addresses or addresses & protected_addresses:
            leaves[index] = jax.block_until_ready(sharding.copy_arrays(x))
        protected_addresses |= addresses
    run.train_state = structure.unflatten(leaves)


def _is_large(x: jax.Array) -> bool:
    return x.nbytes >= _MIN_DONATED_BYTES and not trees.is_key(x)


def _resume_run(resume: FitResult, state_type: TrainState, task: Task) -> RunState:
    """Return a run that shares the device arrays of `resume`."""
    run_state.check_same_settings(
        resume._continuation.settings,
        task.describe_settings(state_type),
        "resume does not match this call",
        "start a new run from resume.params",
    )
    run = resume._continuation.run.copy()
    run.train_state = sharding.place_like(task.mesh, run.train_state, state_type)
    if run.best is not None:
        variables = sharding.place_like(task.mesh, run.best.variables, state_type.variables)
        run.best = run.best._replace(variables=variables)
    return run
