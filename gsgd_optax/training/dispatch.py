"""The compiled function that takes the steps of one chunk."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.core.sharding import match_sharding
from gsgd_optax.core.trees import Tree
from gsgd_optax.training import sharding
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.data.chunk import BatchChunk, DeviceBatches
from gsgd_optax.training.model import FrozenArrays
from gsgd_optax.training.task import Task
from gsgd_optax.training.train_step import Monitor, Status, TrainState, TrainStep

Hyperparams = dict[str, Any]

_MAX_STEP_COUNT = 1024
_MAX_METRIC_VALUE_COUNT = 2**20
_MAX_CONCATENATED_SIZE = 2**14


class ChunkOutput(NamedTuple):
    """What a dispatch returns besides the state."""

    monitor: Monitor
    step_count: Any
    metric_rows: Any  # One row for each step, with all its metrics flattened.


class _Control(NamedTuple):
    """The scalars of a dispatch. They are transferred as one array."""

    seed: Any
    epoch: Any
    epoch_step: Any
    epoch_length: Any
    start_offset: Any
    end_offset: Any


class ChunkRunner:
    """Runs `train_step` over chunks, in a compiled loop with a variable number of iterations.

    With `run_count`, the state, the monitor and the hyperparameters have a leading axis of that
    many runs, which all see the same batches.
    """

    def __init__(
        self,
        train_step: TrainStep,
        make_optimizer: Callable[..., Any],
        task: Task,
        seed: int,
        run_count: int | None = None,
    ) -> None:
        self.train_step, self._make_optimizer = train_step, make_optimizer
        self._frozen, self._seed, self._mesh, self._run_count = (
            task.frozen,
            seed,
            task.mesh,
            run_count,
        )
        self._metric_shapes: dict[str, tuple[int, ...]] = {}
        function: Callable[..., Any] = self._run_steps
        if run_count is not None:
            function = jax.vmap(function, (0, 0, 0, None, None, None), axis_size=run_count)
        self._compiled = CompiledFunction(
            "train_steps", function, task.mesh, train_step.is_in_place
        )

        # In a loop, XLA needs more temporary memory, and a large step gains nothing from it.
        is_large_minibatch_step = train_step.is_in_place and task.source.epoch_length != 1
        value_count = 3 + sum(map(math.prod, train_step.objective.metric_shapes.values()))
        task.source.max_capacity = (
            None
            if train_step.objective.avoids_loops or is_large_minibatch_step
            else max(1, min(_MAX_STEP_COUNT, _MAX_METRIC_VALUE_COUNT // value_count))
        )

    @property
    def metric_names(self) -> list[str]:
        """The names of the per-step metrics, which are known after the first dispatch."""
        return list(self._metric_shapes)

    def init_monitor(self, previous_loss: float = math.nan, is_mid_epoch: bool = False) -> Monitor:
        shape = () if self._run_count is None else (self._run_count,)
        monitor = Monitor(
            np.full(shape, Status.RUNNING, np.int32),
            np.full(shape, previous_loss, jnp.result_type(float)),
            np.full(shape, is_mid_epoch),
        )
        return jax.tree.map(functools.partial(sharding.replicate_host_array, self._mesh), monitor)

    def run_chunk(
        self,
        state: TrainState,
        monitor: Monitor,
        chunk: BatchChunk,
        steps: range,
        hyperparams: Hyperparams | None = None,
    ) -> tuple[TrainState, ChunkOutput]:
        """Start the given steps of `chunk`, and return without waiting for them."""
        control = self._pack_control(chunk, steps)
        return self._compiled(
            state, monitor, hyperparams or {}, self._frozen, chunk.arrays, control
        )

    def unpack_metrics(self, output: ChunkOutput) -> dict[str, np.ndarray]:
        """Return each metric with a leading axis of steps, followed by one of runs in a sweep."""
        step_count = int(np.asarray(output.step_count).max())
        rows = np.asarray(output.metric_rows)
        rows = (rows if self._run_count is None else rows.swapaxes(0, 1))[:step_count]
        rows, metrics, start = rows.astype(np.float64), {}, 0
        for name, shape in self._metric_shapes.items():
            end = start + math.prod(shape)
            metrics[name], start = rows[..., start:end].reshape(rows.shape[:-1] + shape), end
        return metrics

    def _pack_control(self, chunk: BatchChunk, steps: range) -> np.ndarray:
        first = chunk.start
        offsets = steps.start - first.step, steps.stop - first.step
        values = _Control(self._seed, first.epoch, first.epoch_step, chunk.epoch_length, *offsets)
        return np.array(values, np.uint32)

    def _run_steps(
        self,
        initial: TrainState,
        monitor: Monitor,
        hyperparams: Hyperparams,
        frozen: FrozenArrays,
        arrays: DeviceBatches,
        packed_control: jax.Array,
    ) -> tuple[TrainState, ChunkOutput]:
        optimizer = self._make_optimizer(**hyperparams)
        control = _Control(*jnp.unstack(packed_control))

        @functools.partial(jax.jit, inline=True)
        def take_step(state: TrainState, monitor: Monitor, offset: Any) -> tuple[Any, Any, Any]:
            epoch_count = jax.lax.div(control.epoch_step + offset, control.epoch_length)
            epoch_step = jax.lax.rem(control.epoch_step + offset, control.epoch_length)
            ends_epoch = epoch_step + 1 == control.epoch_length
            key = None
            if self.train_step.objective.model.has_state:
                key = jax.random.fold_in(jax.random.key(control.seed), control.epoch + epoch_count)
                key = jax.random.fold_in(key, epoch_step)
            call = functools.partial(arrays.call_on_batch, offset=offset, ends_epoch=ends_epoch)
            state, monitor, metrics = self.train_step(
                optimizer, state, frozen, monitor, call, key, ends_epoch
            )
            self._metric_shapes = {name: jnp.shape(x) for name, x in metrics.items()}
            row = jnp.concatenate([jnp.ravel(x).astype(float) for x in metrics.values()])
            return state, monitor, row

        if arrays.capacity is None:
            state, monitor, row = take_step(initial, monitor, control.start_offset)
            output = ChunkOutput(monitor, jnp.ones((), jnp.uint32), row[None])
        else:
            state, output = self._loop_over_steps(
                take_step, initial, monitor, control, arrays.capacity
            )
        if not self.train_step.is_in_place:
            is_finite = _are_weights_finite(state.variables.weights, initial.variables.weights)
            output = output._replace(monitor=output.monitor.report(Status.DIVERGED, ~is_finite))
        if self._mesh is not None:
            replicated = sharding.get_batch_sharding(self._mesh, ())
            output = jax.lax.with_sharding_constraint(output, replicated)
        return jax.tree.map(match_sharding, state, initial), output

    def _loop_over_steps(
        self, take_step: Any, state: TrainState, monitor: Monitor, control: _Control, capacity: int
    ) -> tuple[TrainState, ChunkOutput]:
        def should_continue(carry: tuple[TrainState, ChunkOutput]) -> jax.Array:
            has_steps = control.start_offset + carry[1].step_count < control.end_offset
            if self._run_count is not None:  # A condition that varies by run would mask the state.
                return has_steps
            return has_steps & (carry[1].monitor.status == Status.RUNNING.value)

        def run_iteration(carry: tuple[TrainState, ChunkOutput]) -> tuple[TrainState, ChunkOutput]:
            state, (monitor, index, rows) = carry
            state, monitor, row = take_step(state, monitor, control.start_offset + index)
            rows = jax.lax.dynamic_update_index_in_dim(rows, row, index, 0)
            return state, ChunkOutput(monitor, index + 1, rows)

        row_type = take_step.eval_shape(state, monitor, control.start_offset)[2]
        rows = jnp.zeros((capacity, *row_type.shape), row_type.dtype)
        output = ChunkOutput(monitor, jnp.zeros((), jnp.uint32), rows)
        return jax.lax.while_loop(should_continue, run_iteration, (state, output))


def _are_weights_finite(weights: Tree, initial: Tree) -> jax.Array:
    """A constant infinity, as in an attention mask, is not divergence."""
    pairs = zip(jax.tree.leaves(weights), jax.tree.leaves(initial), strict=True)
    checks = [jnp.isfinite(new) | (new == old) for new, old in pairs]
    # The small leaves share one reduction, because each takes longer to compile than to run.
    small = [x.ravel() for x in checks if x.size <= _MAX_CONCATENATED_SIZE]
    large = [jnp.all(x)[None] for x in checks if x.size > _MAX_CONCATENATED_SIZE]
    return jnp.all(jnp.concatenate(small + large))
