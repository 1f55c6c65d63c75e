"""The compiled functions that take the steps of one chunk."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.core.sharding import match_sharding
from gsgd_optax.core.trees import Tree
from gsgd_optax.training import sharding
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.data.chunk import BatchChunk, DeviceBatches
from gsgd_optax.training.data.stream_source import StreamSource
from gsgd_optax.training.task import Task
from gsgd_optax.training.train_step import StepRecord, TrainState, TrainStep

_MAX_STEP_COUNT = 1024
_MAX_METRIC_VALUE_COUNT = 2**20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedRecords:
    """A flattened `StepRecord` in each row, because each array costs a kernel and a transfer."""

    rows: Any
    structure: Any = dataclasses.field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def pack_record(cls, record: StepRecord) -> "PackedRecords":
        leaves, structure = jax.tree.flatten(record)
        row = jnp.concatenate([jnp.ravel(x).astype(float) for x in leaves])
        return cls(row[None], structure, tuple(map(jnp.shape, leaves)))

    def unpack(self, start: int, count: int) -> StepRecord:
        """Return float64 arrays with a leading axis of steps, up to the first that converged."""
        rows = np.asarray(self.rows)
        rows = (rows[start : start + count] if len(rows) > 1 else rows).astype(np.float64)
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        columns = zip(np.split(rows, ends[:-1], 1), self.shapes, strict=True)
        record = self.structure.unflatten([x.reshape(count, *shape) for x, shape in columns])
        if record.convergence is not None and record.convergence.any():
            count = np.flatnonzero(record.convergence)[0] + 1
            record = jax.tree.map(lambda x: x[:count], record)
        return record


class _Control(NamedTuple):
    """The scalars of a dispatch. `epoch` and `epoch_step` are those of the chunk's first step."""

    start_offset: Any
    end_offset: Any
    epoch: Any = None
    epoch_step: Any = None
    epoch_length: Any = None
    seed: Any = None
    last_loss: Any = None
    is_evaluated: Any = None  # Whether to use the evaluation that was passed, and not the batch.

    def locate_step(self, offset: Any) -> tuple[Any, Any]:
        """Return the step's key, and whether the step ends an epoch."""
        if self.epoch is None:
            return None, None
        epoch = self.epoch + jax.lax.div(self.epoch_step + offset, self.epoch_length)
        epoch_step = jax.lax.rem(self.epoch_step + offset, self.epoch_length)
        key = None
        if self.seed is not None:
            key = functools.reduce(
                jax.random.fold_in, (epoch, epoch_step), jax.random.key(self.seed)
            )
        return key, epoch_step + 1 == self.epoch_length


class _BatchRequiredError(Exception):
    """The optimizer evaluates the loss itself, so it cannot be compiled apart from the batch."""


def _require_batch(_: Tree) -> Any:
    raise _BatchRequiredError


class Dispatcher:
    """Runs a step function over chunks, in a compiled loop with a variable number of iterations.

    The program is compiled for the shape of a stream's first batch. A batch of another shape is
    evaluated by a program of its own, whose output is passed to the optimizer in the first one.
    """

    def __init__(self, step: TrainStep, task: Task) -> None:
        self._step, self._task, is_in_place = step, task, step.is_in_place
        self._run = CompiledFunction("train_steps", self._run_steps, task.mesh, is_in_place)
        self._evaluate = CompiledFunction("evaluate_batch", self._evaluate_step, task.mesh)
        self._shares_optimizer = step.is_separable and isinstance(task.source, StreamSource)
        self._placeholders: tuple[DeviceBatches | None, Any] | None = None

        # In a loop, XLA needs more temporary memory, and a large step gains nothing from it.
        if not (task.objective.avoids_loops or is_in_place):
            value_count = 5 + sum(x.size for x in task.objective.output_type.metrics.values())
            capacity = min(_MAX_STEP_COUNT, _MAX_METRIC_VALUE_COUNT // value_count)
            task.source.max_capacity = max(1, capacity)

    def start_steps(
        self, state: TrainState, chunk: BatchChunk, steps: range, last_loss: float | None
    ) -> tuple[TrainState, PackedRecords]:
        """Start the given steps of `chunk`, and return without waiting for them."""
        first, seed = chunk.start, self._task.source.settings["seed"]
        values = [steps.start - first.step, steps.stop - first.step]
        if self._task.model.has_state or chunk.arrays.last_batch_size:
            values += [first.epoch, first.epoch_step, chunk.epoch_length]
            values += [seed] * self._task.model.has_state
        control = _Control(*map(np.uint32, values))
        if last_loss is not None:
            control = control._replace(last_loss=np.array(last_loss, jnp.result_type(float)))
        if self._shares_optimizer:
            try:
                return self._start_with_shared_optimizer(state, chunk, control)
            except _BatchRequiredError:
                self._shares_optimizer = False
        return self._run(state, self._task.frozen, chunk.arrays, None, control)

    def _start_with_shared_optimizer(
        self, state: TrainState, chunk: BatchChunk, control: _Control
    ) -> tuple[TrainState, PackedRecords]:
        frozen = self._task.frozen
        self._placeholders = self._placeholders or self._make_placeholders(state)
        arrays, evaluations = self._placeholders
        if chunk.has_first_shape:
            arrays = chunk.arrays
        else:
            evaluations = self._evaluate(state, frozen, chunk.arrays, control)
        if arrays is not None and evaluations is not None:
            control = control._replace(is_evaluated=np.bool_(not chunk.has_first_shape))
        return self._run(state, frozen, arrays, evaluations, control)

    def _make_placeholders(self, state: TrainState) -> tuple[DeviceBatches | None, Any]:
        """Return the unused batches and evaluation for a loop, or None for a step without one."""
        assert isinstance(self._task.source, StreamSource)
        arrays, mesh = self._task.source.get_first_step(), self._task.mesh
        if arrays.capacity is None:
            return None, None
        types = self._task.objective.output_type._replace(mutable=None, grads=None)
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types)
        weights, mutable = state.variables
        evaluation = sharding.put_on_mesh(mesh, zeros)._replace(mutable=mutable, grads=weights)
        return arrays, (evaluation, state.eval_mutable)

    def _evaluate_step(
        self, state: TrainState, frozen: Any, arrays: DeviceBatches, control: _Control
    ) -> Any:
        key, ends_epoch = control.locate_step(control.start_offset)
        evaluate = functools.partial(self._step.evaluate, state, frozen, key)
        evaluation, eval_mutable = arrays.call_on_batch(control.start_offset, ends_epoch, evaluate)
        grads = jax.tree.map(match_sharding, evaluation.grads, state.variables.weights)
        return evaluation._replace(grads=grads), eval_mutable

    def _run_steps(
        self, initial: TrainState, frozen: Any, arrays: Any, evaluations: Any, control: _Control
    ) -> tuple[TrainState, PackedRecords]:
        @functools.partial(jax.jit, inline=True)
        def take_step(state: TrainState, offset: Any, last_loss: Any) -> tuple[Any, StepRecord]:
            key, ends_epoch = control.locate_step(offset)
            if arrays is None:
                return self._step.update(state, evaluations, _require_batch, last_loss)
            call = functools.partial(arrays.call_on_batch, offset, ends_epoch)
            if evaluations is None:
                return self._step(state, frozen, key, call, last_loss)
            evaluate = functools.partial(self._step.evaluate, state, frozen, key)
            selected = jax.lax.cond(
                control.is_evaluated, lambda: evaluations, lambda: call(evaluate)
            )
            return self._step.update(state, selected, _require_batch, last_loss)

        if arrays is None or arrays.capacity is None:
            state, record = take_step(initial, control.start_offset, control.last_loss)
            records = PackedRecords.pack_record(record)
        else:
            state, records = _loop_over_steps(take_step, initial, control, arrays.capacity)
        if self._task.mesh is not None:
            replicated = sharding.get_batch_sharding(self._task.mesh, ())
            records = jax.lax.with_sharding_constraint(records, replicated)
        return jax.tree.map(match_sharding, state, initial), records


def _loop_over_steps(
    take_step: Any, state: TrainState, control: _Control, capacity: int
) -> tuple[TrainState, PackedRecords]:
    """Each step writes the row at its offset in the chunk. Convergence ends the loop early."""

    def run_iteration(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        offset, end_offset, last_loss, state, rows = carry
        state, record = take_step(state, offset, last_loss)
        rows = jax.lax.dynamic_update_slice_in_dim(
            rows, PackedRecords.pack_record(record).rows, offset, 0
        )
        if record.convergence is not None:
            end_offset = jnp.where(record.convergence != 0, offset, end_offset)
            last_loss = record.metrics["loss"].astype(last_loss.dtype)
        return offset + 1, end_offset, last_loss, state, rows

    record_type = take_step.eval_shape(state, control.start_offset, control.last_loss)[1]
    packed = jax.eval_shape(PackedRecords.pack_record, record_type)
    rows = jnp.zeros((capacity, packed.rows.shape[1]), packed.rows.dtype)
    carry = control.start_offset, control.end_offset, control.last_loss, state, rows
    *_, state, rows = jax.lax.while_loop(lambda carry: carry[0] < carry[1], run_iteration, carry)
    return state, dataclasses.replace(packed, rows=rows)
