"""The compiled functions that take the steps of one chunk."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.core.sharding import match_sharding
from gsgd_optax.training import sharding
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.data.chunk import BatchChunk, BatchSource, DeviceBatches
from gsgd_optax.training.objective import ModelOutput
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

    def unpack_records(self, start: int, count: int) -> StepRecord:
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
    uses_output: Any = None  # Whether to use the `ModelOutput` that was passed, and not the batch.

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


def _require_batch(_: Any) -> Any:
    raise _BatchRequiredError


class Dispatcher:
    """Runs a step function over chunks, in a compiled loop with a variable number of iterations.

    The program is compiled for the shape of a stream's first batch. For a batch of another shape,
    the model runs in a program of its own, whose output is passed to the optimizer in the first.
    """

    def __init__(self, step: TrainStep, source: BatchSource) -> None:
        self._step, self._source, self._mesh = step, source, step.objective.mesh
        self._run_steps = CompiledFunction(
            "train_steps", self._trace_steps, self._mesh, donate=step.is_in_place
        )
        self._run_model = CompiledFunction("evaluate_batch", self._trace_model, self._mesh)
        self._shares_optimizer = source.epoch_length is None
        self._placeholder_batches: DeviceBatches | None = None
        self._placeholder_output: ModelOutput | None = None

        # In a loop, XLA needs more temporary memory, and a large step gains nothing from it.
        if not (step.objective.avoids_loops or step.is_in_place):
            value_count = 5 + sum(x.size for x in step.objective.output_type.metrics.values())
            capacity = min(_MAX_STEP_COUNT, _MAX_METRIC_VALUE_COUNT // value_count)
            source.max_capacity = max(1, capacity)

    def start_steps(
        self, state: TrainState, chunk: BatchChunk, steps: range, last_loss: float | None
    ) -> tuple[TrainState, PackedRecords]:
        """Start the given steps of `chunk`, and return without waiting for them."""
        first, has_key = chunk.start, self._step.objective.model.has_state
        values = [steps.start - first.step, steps.stop - first.step]
        if has_key or chunk.arrays.last_batch_size:
            values += [first.epoch, first.epoch_step, chunk.epoch_length]
            values += [self._source.settings["seed"]] * has_key
        control = _Control(*map(np.uint32, values))
        if last_loss is not None:
            control = control._replace(last_loss=np.array(last_loss, jnp.result_type(float)))
        if self._shares_optimizer:
            try:
                return self._run_steps(state, *self._route_chunk(state, chunk, control))
            except _BatchRequiredError:
                self._shares_optimizer = False
        return self._run_steps(state, chunk.arrays, None, control)

    def _route_chunk(
        self, state: TrainState, chunk: BatchChunk, control: _Control
    ) -> tuple[DeviceBatches | None, ModelOutput | None, _Control]:
        """Return arguments whose shapes do not depend on those of a stream's `chunk`."""
        if self._placeholder_output is None and (batches := self._source.get_placeholder_batches()):
            output_type = jax.eval_shape(self._trace_model, state, batches, control)
            output_type = output_type._replace(mutable=None, grads=None, eval_mutable=None)
            zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), output_type)
            weights, mutable = state.variables
            self._placeholder_batches = batches
            self._placeholder_output = sharding.put_on_mesh(self._mesh, zeros)._replace(
                mutable=mutable, grads=weights, eval_mutable=state.eval_mutable
            )
        control = control._replace(uses_output=np.bool_(not chunk.has_first_shape))
        if chunk.has_first_shape:
            return chunk.arrays, self._placeholder_output, control
        return self._placeholder_batches, self._run_model(state, chunk.arrays, control), control

    def _trace_model(self, state: TrainState, arrays: DeviceBatches, control: _Control) -> Any:
        key, ends_epoch = control.locate_step(control.start_offset)
        run_model = functools.partial(self._step.run_model, state, key)
        output = arrays.call_on_batch(control.start_offset, ends_epoch, run_model)
        grads = jax.tree.map(match_sharding, output.grads, state.variables.weights)
        return output._replace(grads=grads)

    def _trace_steps(
        self, initial: TrainState, arrays: Any, passed_output: Any, control: _Control
    ) -> tuple[TrainState, PackedRecords]:
        """Either of `arrays` and `passed_output` may be None. With both, `control` selects one."""

        @functools.partial(jax.jit, inline=True)
        def take_step(state: TrainState, offset: Any, last_loss: Any) -> tuple[Any, StepRecord]:
            key, ends_epoch = control.locate_step(offset)

            def call_on_batch(function: Any) -> Any:
                return arrays.call_on_batch(offset, ends_epoch, function)

            def run_model() -> ModelOutput:
                return call_on_batch(functools.partial(self._step.run_model, state, key))

            if passed_output is None:
                return self._step.run_optimizer(state, run_model(), key, call_on_batch, last_loss)
            output = passed_output
            if arrays is not None:
                output = jax.lax.cond(control.uses_output, lambda: passed_output, run_model)
            return self._step.run_optimizer(state, output, key, _require_batch, last_loss)

        if arrays is None or arrays.capacity is None:
            state, record = take_step(initial, control.start_offset, control.last_loss)
            records = PackedRecords.pack_record(record)
        else:
            state, records = _loop_over_steps(take_step, initial, control, arrays.capacity)
        if self._mesh is not None:
            replicated = sharding.get_batch_sharding(self._mesh, ())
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
    rows = np.zeros((capacity, packed.rows.shape[1]), packed.rows.dtype)  # It needs no kernel.
    carry = control.start_offset, control.end_offset, control.last_loss, state, rows
    *_, state, rows = jax.lax.while_loop(lambda carry: carry[0] < carry[1], run_iteration, carry)
    return state, dataclasses.replace(packed, rows=rows)
