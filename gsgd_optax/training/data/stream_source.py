"""Batches from an iterable, stacked into chunks and transferred ahead of their use."""

import operator
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from gsgd_optax.core.trees import Tree
from gsgd_optax.training import sharding
from gsgd_optax.training.data.checksum import DATA_SAMPLE_BYTES, compute_checksum
from gsgd_optax.training.data.chunk import (
    BatchChunk,
    BatchSource,
    DeviceBatches,
    Microbatches,
    Position,
    count_samples,
)
from gsgd_optax.training.data.step_reader import HostBatch, StepReader, is_in_host_memory

_UNKNOWN_EPOCH_LENGTH = 2**31 - 1
# Above these sizes, stacking batches costs more than the dispatches that it saves.
_MAX_CHUNK_BYTES = 2**20
_MAX_CHUNK_STEP_COUNT = 128


class StreamSource(BatchSource):
    """An iterable of batches. One pass over it is an epoch."""

    def __init__(
        self,
        reader: StepReader,
        settings: dict[str, Any],
        mesh: Mesh | None,
        iterator: Iterator[Any] | None = None,
        samples: Tree = None,
    ) -> None:
        """`samples` are the arrays that the batches are drawn from, if they are known."""
        self._reader, self._samples = reader, samples
        self.settings, self.mesh, self.iterator = settings, mesh, iterator
        first_step = reader.peek_step()
        if first_step is None:
            raise ValueError(
                "data yielded no batch. A generator can be read only once: create a new one."
            )
        self._first_step, self._first_checksum = first_step, self._compute_checksum(first_step)

    def get_batch_type(self) -> Tree:
        (batch,) = self.get_first_batches(1)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)

    def get_first_batches(self, max_count: int) -> list[Tree]:
        return self._transfer_arrays(_list_batches(self._first_step, max_count), 0)

    def get_placeholder_batches(self) -> DeviceBatches | None:
        capacity = self._get_capacity()
        return self._stack_steps([self._first_step], capacity) if capacity else None

    def compute_checksum(self) -> int:
        if self._samples is None:
            return self._first_checksum
        return compute_checksum(self._samples, DATA_SAMPLE_BYTES)

    def is_reproducible(self) -> bool:
        """An iterator cannot be read again, so it is assumed to be."""
        if self.iterator is not None or self._samples is not None:
            return True
        self.restart_reading()
        first_step = self._reader.peek_step()
        return first_step is not None and self._compute_checksum(first_step) == self._first_checksum

    def get_iterator_state(self, position: Position) -> Any:
        if sharding.is_multi_process(self.mesh):
            return None  # Each process has its own state, and only one writes the metadata.
        return self._reader.find_state(position.epoch, position.epoch_step)

    def seek_position(self, position: Position, state: Any, exhausted_length: int = 0) -> Position:
        """If an iterator ended after `exhausted_length` steps, a longer one continues its epoch."""
        if self.iterator is not None and exhausted_length and position.epoch_step == 0:
            earlier = self.seek_position(
                Position(position.step, position.epoch - 1, exhausted_length), None
            )
            return earlier if self._reader.peek_step() else position
        if self.iterator is not None:
            self._reader.epoch = position.epoch
        elif position.epoch != self._reader.epoch:
            self._reader.start_epoch(position.epoch)
        self._reader.seek_step(position.epoch_step, state)
        return position

    def restart_reading(self) -> None:
        super().restart_reading()
        self._reader.start_epoch(0)

    def _compute_checksum(self, step: HostBatch) -> int:
        checksum = compute_checksum(_list_batches(step, 1))
        return sharding.compute_max_over_processes(self.mesh, [checksum])[0]

    def _read_chunk(self, position: Position, preferred_count: int) -> BatchChunk | None:
        reader = self._reader
        if position.epoch != reader.epoch:
            reader.start_epoch(position.epoch)
        first = reader.peek_step()
        if first is None:
            if position.epoch_step == 0 or self.iterator is not None:
                return None
            return self._read_chunk(Position(position.step, position.epoch + 1), preferred_count)

        has_first_shape = first.signature == self._first_step.signature
        capacity = self._get_capacity() if has_first_shape else None
        max_count = min(capacity or 1, preferred_count)
        final_count = self.iterator is not None and (self.step_limit or 0) - position.step
        epoch_length = _UNKNOWN_EPOCH_LENGTH
        try:
            for count in range(1, max_count + 1):
                if count in (max_count, final_count):
                    reader.record_state()
                if count == final_count:
                    break
                # This reads one step beyond the chunk, to find out whether the epoch ends with it.
                step = reader.peek_step(count)
                if step is None:
                    epoch_length = position.epoch_step + count
                if step is None or step.signature != first.signature:
                    break
        except Exception as error:  # It is raised after the batches already read are trained on.
            self._deferred_error = error
        arrays = self._stack_steps(reader.buffer[:count], capacity)
        del reader.buffer[:count]
        return BatchChunk(position, position.step + count, epoch_length, arrays, has_first_shape)

    def _get_capacity(self) -> int | None:
        leaves = self._first_step.leaves
        if self.max_capacity is None or not all(map(is_in_host_memory, leaves)):
            return None
        step_count = _MAX_CHUNK_BYTES // max(1, sharding.count_bytes(leaves))
        capacity = min(step_count, _MAX_CHUNK_STEP_COUNT, self.max_capacity)
        return capacity if capacity > 1 else None

    def _stack_steps(self, steps: list[HostBatch], capacity: int | None) -> DeviceBatches:
        leaves = steps[0].leaves
        if capacity is not None:
            padded = steps + steps[-1:] * (capacity - len(steps))
            columns = zip(*(step.leaves for step in padded), strict=True)
            leaves = [np.array(column, column[0].dtype) for column in columns]
        sample_axis = (capacity is not None) + (self._reader.accumulation_steps > 1)
        batches = steps[0].signature[0].unflatten(self._transfer_arrays(leaves, sample_axis))
        return DeviceBatches(batches, capacity=capacity)

    def _transfer_arrays(self, tree: Tree, sample_axis: int) -> Tree:
        if (mesh := self.mesh) is None:
            return jax.device_put(tree)
        return jax.tree.map(lambda x: _shard_array(mesh, x, sample_axis), tree)


def _list_batches(step: HostBatch, max_count: int) -> list[Tree]:
    batch = step.build_tree()
    if not isinstance(batch, Microbatches):
        return [batch]
    indices = range(min(max_count, count_samples(batch.groups[0])))
    return [jax.tree.map(operator.itemgetter(i), batch.groups[0]) for i in indices]


def _shard_array(mesh: Mesh, x: Any, axis: int) -> jax.Array:
    """With several processes, each has its own part of the samples, unless `x` is global."""
    if not (mesh.is_multi_process and getattr(x, "is_fully_addressable", True)):
        return jax.device_put(x, sharding.get_batch_sharding(mesh, x.shape, axis))
    shape = tuple(n * jax.process_count() if i == axis else n for i, n in enumerate(x.shape))
    target = sharding.get_batch_sharding(mesh, shape, axis)
    if shape != x.shape and not target.spec:
        raise ValueError(
            f"data yielded {x.shape[axis]} samples in each of {jax.process_count()} processes, "
            f"which the first axis of mesh {dict(mesh.shape)} cannot split. Use a batch size "
            "that divides, and drop the last batch if it is shorter."
        )
    return jax.make_array_from_process_local_data(target, np.asarray(x), shape)
