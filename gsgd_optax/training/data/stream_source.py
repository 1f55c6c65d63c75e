"""Batches from an iterable, stacked into chunks and transferred ahead of their use."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training import sharding
from gsgd_optax.training.data.batch_reader import BatchReader, HostBatch, IteratorState
from gsgd_optax.training.data.checksum import DATA_SAMPLE_BYTES, compute_checksum
from gsgd_optax.training.data.chunk import (
    UNKNOWN_EPOCH_LENGTH,
    BatchChunk,
    BatchSource,
    DeviceBatches,
    Microbatches,
    Position,
    count_samples,
)

# Above these sizes, stacking batches costs more than the dispatches that it saves.
_MAX_CHUNK_BYTES = 2**20
_MAX_CHUNK_STEP_COUNT = 128


class StreamSource(BatchSource):
    """An iterable of batches. One pass over it is an epoch."""

    def __init__(
        self,
        make_iterator: Callable[[int], Iterator[Any]],
        iterator: Iterator[Any] | None,
        accumulation_steps: int,
        settings: dict[str, Any],
        mesh: Mesh | None,
        samples: Tree = None,
    ) -> None:
        """`samples` are the arrays that the batches are drawn from, if they are known."""
        self.iterator, self._samples = iterator, samples
        self._accumulation_steps, self._mesh = accumulation_steps, mesh
        self.settings = settings | {"accumulation_steps": accumulation_steps}
        self._reader = BatchReader(make_iterator)
        self._next_step: HostBatch | None = None
        self._error: Exception | None = None
        first_step = self._peek_step()
        if first_step is None:
            raise ValueError(
                "data yielded no batch. A generator can be read only once: create a new one."
            )
        self._first_step, self._first_checksum = first_step, self._compute_checksum(first_step)

    def get_batch_type(self) -> Tree:
        def get_leaf_type(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(self._get_global_shape(x, 0), x.dtype)

        return jax.tree.map(get_leaf_type, self._list_batches(self._first_step, 1)[0])

    def get_first_batches(self, max_count: int) -> list[Tree]:
        return self._transfer_arrays(self._list_batches(self._first_step, max_count), 0)

    def get_first_step(self) -> DeviceBatches:
        return self._stack_steps([self._first_step], self._get_capacity())

    def compute_checksum(self) -> int:
        if self._samples is None:
            return self._first_checksum
        return compute_checksum(self._samples, DATA_SAMPLE_BYTES)

    def is_reproducible(self) -> bool:
        """An iterator cannot be read again, so it is assumed to be."""
        if self.iterator is not None or self._samples is not None:
            return True
        self.restart()
        first_step = self._peek_step()
        return first_step is not None and self._compute_checksum(first_step) == self._first_checksum

    def get_iterator_state(self, position: Position) -> IteratorState | None:
        if sharding.is_multi_process(self._mesh):
            return None  # Each process has its own state, and only one writes the metadata.
        return self._reader.find_state(
            position.epoch, position.epoch_step * self._accumulation_steps
        )

    def seek(self, position: Position, state: Any, exhausted_length: int = 0) -> Position:
        """If an iterator ended after `exhausted_length` steps, a longer one continues its epoch."""
        if self.iterator is not None and exhausted_length and position.epoch_step == 0:
            earlier = self.seek(Position(position.step, position.epoch - 1, exhausted_length), None)
            return earlier if self._peek_step() else position
        if self.iterator is not None:
            self._reader.epoch = position.epoch
        elif position.epoch != self._reader.epoch:
            self._start_epoch(position.epoch)
        if self._reader.restore_state(state) or position.epoch_step:
            self._next_step = None
            self._reader.skip_to(position.epoch_step * self._accumulation_steps)
        return position

    def restart(self) -> None:
        self._start_epoch(0)

    def prefetch_chunk(self, position: Position, preferred_count: int) -> bool:
        try:
            return super().prefetch_chunk(position, preferred_count)
        except Exception as error:
            self._error = error
            return True

    def _start_epoch(self, epoch: int) -> None:
        self._chunk = self._next_step = None
        self._reader.start_epoch(epoch)

    def _list_batches(self, step: HostBatch, max_count: int) -> list[Tree]:
        batch = step.unflatten()
        if not isinstance(batch, Microbatches):
            return [batch]
        indices = range(min(max_count, count_samples(batch.groups[0])))
        return [jax.tree.map(operator.itemgetter(i), batch.groups[0]) for i in indices]

    def _compute_checksum(self, step: HostBatch) -> int:
        checksum = compute_checksum(self._list_batches(step, 1))
        return sharding.compute_max_over_processes(self._mesh, [checksum])[0]

    def _read_chunk(self, position: Position, preferred_count: int) -> BatchChunk | None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        if position.epoch != self._reader.epoch:
            self._start_epoch(position.epoch)
        step = self._peek_step()
        if step is None:
            if position.epoch_step == 0 or self.iterator is not None:
                return None
            return self._read_chunk(Position(position.step, position.epoch + 1), preferred_count)

        signature, epoch_length = step.signature, UNKNOWN_EPOCH_LENGTH
        has_first_shape = signature == self._first_step.signature
        capacity = self._get_capacity() if has_first_shape else None
        max_count = min(capacity or 1, preferred_count)
        steps: list[HostBatch] = []
        final_count = self.iterator is not None and (self.step_limit or 0) - position.step
        try:
            # One step more is read, to find out whether the epoch ends with this chunk.
            while step is not None and step.signature == signature and len(steps) < max_count:
                steps.append(step)
                self._next_step = None
                if len(steps) in (max_count, final_count):
                    self._reader.record_state()
                if len(steps) == final_count:
                    break
                step = self._peek_step()
            if step is None:
                epoch_length = position.epoch_step + len(steps)
        except Exception as error:  # It is raised after the batches already read are trained on.
            self._error = error
        arrays = self._stack_steps(steps, capacity)
        return BatchChunk(
            position, position.step + len(steps), epoch_length, arrays, has_first_shape
        )

    def _peek_step(self) -> HostBatch | None:
        if self._next_step is None:
            is_accumulated = self._accumulation_steps > 1
            read = self._read_microbatches if is_accumulated else self._reader.read_batch
            self._next_step = read()
        return self._next_step

    def _read_microbatches(self) -> HostBatch | None:
        batches = itertools.islice(iter(self._reader.read_batch, None), self._accumulation_steps)
        groups = tuple(
            jax.tree.map(_stack_arrays, *(batch.unflatten() for batch in group))
            for _, group in itertools.groupby(batches, lambda batch: batch.signature)
        )
        leaves, structure = trees.flatten(Microbatches(groups))
        return HostBatch.from_leaves(structure, leaves) if groups else None

    def _get_capacity(self) -> int | None:
        leaves = self._first_step.leaves
        if self.max_capacity is None or not all(map(_is_in_host_memory, leaves)):
            return None
        step_count = _MAX_CHUNK_BYTES // max(1, sharding.count_bytes(leaves))
        capacity = min(step_count, _MAX_CHUNK_STEP_COUNT, self.max_capacity)
        return capacity if capacity > 1 else None

    def _stack_steps(self, steps: list[HostBatch], capacity: int | None) -> DeviceBatches:
        leaves = steps[0].leaves
        if capacity is not None:
            leaves = [np.zeros((capacity, *x.shape), x.dtype) for x in leaves]
            for index, stacked in enumerate(leaves):
                stacked[: len(steps)] = [step.leaves[index] for step in steps]
        sample_axis = (capacity is not None) + (self._accumulation_steps > 1)
        batches = steps[0].signature[0].unflatten(self._transfer_arrays(leaves, sample_axis))
        return DeviceBatches(batches, capacity=capacity)

    def _transfer_arrays(self, tree: Tree, sample_axis: int) -> Tree:
        if (mesh := self._mesh) is None:
            return jax.device_put(tree)
        return jax.tree.map(lambda x: self._shard_array(mesh, x, sample_axis), tree)

    def _get_global_shape(self, x: Any, axis: int) -> tuple[int, ...]:
        """With several processes, each yields its own part of the samples."""
        shape = list(x.shape)
        if sharding.is_multi_process(self._mesh) and x.ndim > axis and not _is_global(x):
            shape[axis] *= jax.process_count()
        return tuple(shape)

    def _shard_array(self, mesh: Mesh, x: Any, axis: int) -> jax.Array:
        shape = self._get_global_shape(x, axis)
        target = sharding.get_batch_sharding(mesh, shape, axis)
        if not mesh.is_multi_process or _is_global(x):
            return jax.device_put(x, target)
        if shape != x.shape and target == NamedSharding(mesh, PartitionSpec()):
            raise ValueError(
                f"data yielded {x.shape[axis]} samples in each of {jax.process_count()} processes, "
                f"which the first axis of mesh {dict(mesh.shape)} cannot split. Use a batch size "
                "that divides, and drop the last batch if it is shorter."
            )
        return jax.make_array_from_process_local_data(target, np.asarray(x), shape)


def _is_global(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_fully_addressable


def _is_in_host_memory(x: Any) -> bool:
    if not isinstance(x, jax.Array):
        return True
    return not trees.is_key(x) and [device.platform for device in x.devices()] == ["cpu"]


def _stack_arrays(*arrays: Any) -> Any:
    return (np if all(map(_is_in_host_memory, arrays)) else jnp).stack(arrays)
