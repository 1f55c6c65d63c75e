"""Batches from an iterable, stacked into chunks and transferred ahead of their use."""

import itertools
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
from gsgd_optax.training.data.chunk import (
    UNKNOWN_EPOCH_LENGTH,
    BatchChunk,
    BatchSource,
    DeviceBatches,
    Microbatches,
    Position,
    count_samples,
)
from gsgd_optax.training.fingerprint import DATA_SAMPLE_BYTES, compute_checksum

# Above these sizes, stacking batches costs more than the dispatches that it saves.
_MAX_CHUNK_BYTES = 2**20
_MAX_CHUNK_STEP_COUNT = 64


class StreamSource(BatchSource):
    """An iterable of batches. One pass over it is an epoch.

    Attributes:
        iterator: The user's iterator if it can be read only once, else None.
        step_limit: The step at which the run ends. `iterator` is not read beyond it.
        is_exhausted: Whether a restored run had already read `iterator` to its end.
    """

    step_limit: int | None = None
    is_exhausted = False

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
        first_batch = self._reader.peek_batch()
        if first_batch is None:
            raise ValueError(
                "data yielded no batch. A generator can be read only once: create a new one."
            )
        self._first_batch = first_batch
        self._next_step_batch: HostBatch | None = None
        self._error: Exception | None = None

    def get_batch_type(self) -> Tree:
        def get_leaf_type(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(self._get_global_shape(x, 0), x.dtype)

        return jax.tree.map(get_leaf_type, self._first_batch.unflatten())

    def compute_checksum(self) -> int:
        if self._samples is not None:
            return compute_checksum(self._samples, DATA_SAMPLE_BYTES)
        return self._compute_batch_checksum(self._first_batch)

    def is_reproducible(self) -> bool:
        """Whether a second pass has the same checksum. An iterator is assumed to."""
        if self.iterator is not None or self._samples is not None:
            return True
        self._reader.start_epoch(0)
        return self._compute_batch_checksum(self._reader.peek_batch()) == self.compute_checksum()

    def get_iterator_state(self, position: Position) -> IteratorState | None:
        if sharding.is_multi_process(self._mesh):
            return None  # Each process has its own state, and only one writes the metadata.
        return self._reader.find_state(position.epoch, self._count_batches(position))

    def seek(self, position: Position, state: IteratorState | None) -> None:
        self._chunk = self._next_step_batch = None
        if self.iterator is not None:
            self._reader.epoch = position.epoch
        self._reader.seek(position.epoch, self._count_batches(position), state)

    def restart(self) -> None:
        self._chunk = self._next_step_batch = None
        self._reader.start_epoch(0)

    def prefetch_chunk(self, position: Position, preferred_count: int) -> bool:
        try:
            return super().prefetch_chunk(position, preferred_count)
        except Exception as error:
            self._error = error
            return True

    def _count_batches(self, position: Position) -> int:
        return position.epoch_step * self._accumulation_steps

    def _compute_batch_checksum(self, batch: HostBatch | None) -> int:
        checksum = compute_checksum(batch and batch.leaves, _MAX_CHUNK_BYTES)
        return sharding.compute_max_over_processes(self._mesh, [checksum])[0]

    def _read_chunk(self, position: Position, preferred_count: int) -> BatchChunk | None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        if self.is_exhausted:
            return None
        if position.epoch != self._reader.epoch:
            self._reader.start_epoch(position.epoch)
        first = self._peek_step_batch()
        if first is None:
            if position.epoch_step == 0 or self.iterator is not None:
                return None
            return self._read_chunk(Position(position.step, position.epoch + 1), preferred_count)

        self._reader.record_state()
        capacity, epoch_length = self._get_capacity(first), UNKNOWN_EPOCH_LENGTH
        batches: list[HostBatch] = []
        batch: HostBatch | None = first
        try:
            while batch is not None and batch.signature == first.signature:
                batches.append(batch)
                self._next_step_batch = None
                if self.iterator is not None and position.step + len(batches) == self.step_limit:
                    break
                batch = self._peek_step_batch()
                if len(batches) == min(capacity or 1, preferred_count):
                    break
            if batch is None:
                epoch_length = position.epoch_step + len(batches)
        except Exception as error:  # It is raised after the batches already read are trained on.
            self._error = error
        sample_counts = np.full(len(batches), count_samples(first.unflatten()))
        arrays = DeviceBatches(self._transfer_batches(batches, capacity), capacity=capacity)
        return BatchChunk(position, epoch_length, sample_counts, arrays)

    def _peek_step_batch(self) -> HostBatch | None:
        if self._next_step_batch is None:
            is_accumulated = self._accumulation_steps > 1
            read = self._read_microbatches if is_accumulated else self._reader.read_batch
            self._next_step_batch = read()
        return self._next_step_batch

    def _read_microbatches(self) -> HostBatch | None:
        batches = itertools.islice(iter(self._reader.read_batch, None), self._accumulation_steps)
        groups = tuple(
            jax.tree.map(_stack_arrays, *(batch.unflatten() for batch in group))
            for _, group in itertools.groupby(batches, lambda batch: batch.signature)
        )
        leaves, structure = trees.flatten(Microbatches(groups))
        return HostBatch.from_leaves(structure, leaves) if groups else None

    def _get_capacity(self, batch: HostBatch) -> int | None:
        if self.max_capacity is None or not all(map(_is_in_host_memory, batch.leaves)):
            return None
        step_count = _MAX_CHUNK_BYTES // max(1, sharding.count_bytes(batch.leaves))
        capacity = min(step_count, _MAX_CHUNK_STEP_COUNT, self.max_capacity)
        return capacity if capacity > 1 else None

    def _transfer_batches(self, batches: list[HostBatch], capacity: int | None) -> Tree:
        leaves = batches[0].leaves
        if capacity is not None:
            leaves = [np.zeros((capacity, *x.shape), x.dtype) for x in leaves]
            for index, stacked in enumerate(leaves):
                stacked[: len(batches)] = [batch.leaves[index] for batch in batches]
        if self._mesh is None:
            leaves = jax.device_put(leaves)
        else:
            sample_axis = (capacity is not None) + (self._accumulation_steps > 1)
            leaves = [self._shard_array(self._mesh, x, sample_axis) for x in leaves]
        return batches[0].signature[0].unflatten(leaves)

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
