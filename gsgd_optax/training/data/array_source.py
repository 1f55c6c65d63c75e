"""Batches from a pytree of arrays, in a new permutation each epoch."""

import operator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training import sharding
from gsgd_optax.training.data import conversion
from gsgd_optax.training.data.checksum import DATA_SAMPLE_BYTES, compute_checksum
from gsgd_optax.training.data.chunk import BatchChunk, BatchSource, DeviceBatches, Position

# NumPy data up to this size is copied to the device once. More is transferred in chunks this size.
TRANSFER_BYTES = 32 * 2**20
_MAX_CHUNK_INDEX_COUNT = 2**17


class ArraySource(BatchSource):
    """Arrays that share a leading axis of samples."""

    epoch_length: int

    def __init__(
        self,
        data: Tree,
        batch_size: int | None,
        accumulation_steps: int,
        shuffle: bool,
        seed: int,
        mesh: Mesh | None,
    ) -> None:
        arrays = jax.tree.map_with_path(_convert_leaf, data)
        self._size = size = _get_common_length(arrays)
        self._microbatch_size = min(batch_size or -(-size // accumulation_steps), size)
        self._step_size = min(self._microbatch_size * accumulation_steps, size)
        self.epoch_length = -(-size // self._step_size)
        self._shuffle, self._seed, self.mesh = shuffle, seed, mesh
        self.settings = {
            "data size": size,
            "batch_size": self._step_size,
            "seed": seed,
            "shuffle": shuffle,
        }
        host_arrays = [x for x in jax.tree.leaves(arrays) if isinstance(x, np.ndarray)]
        is_small = sharding.count_bytes(host_arrays) <= TRANSFER_BYTES
        self._is_resident = is_small or self.epoch_length == 1
        if self._is_resident:
            self._arrays = jax.tree.map_with_path(self._transfer_array, arrays)
        else:
            self._arrays = jax.tree.map(np.asarray, arrays)
        # RandomState's stream is frozen, so a checkpoint resumes identically under any NumPy.
        self._generator = np.random.RandomState(0)
        self._permutation: tuple[int, np.ndarray] | None = None

    def get_batch_type(self) -> Tree:
        def get_leaf_type(x: Any) -> jax.ShapeDtypeStruct:
            dtype = x.dtype if isinstance(x, jax.Array) else conversion.get_device_dtype(x.dtype)
            return jax.ShapeDtypeStruct((self._microbatch_size, *x.shape[1:]), dtype)

        return jax.tree.map(get_leaf_type, self._arrays)

    def get_first_batches(self, max_count: int) -> list[Tree]:
        size = self._microbatch_size
        if size == self._size:
            return [self._arrays]
        order = self._get_permutation(0)[0] if self.epoch_length > 1 else np.arange(self._size)
        rows = order[: len(order) // size * size].reshape(-1, size)[:max_count]
        if self._is_resident:
            return [jax.tree.map(operator.itemgetter(indices), self._arrays) for indices in rows]
        return [self._transfer_samples(indices) for indices in rows]

    def compute_checksum(self) -> int:
        return compute_checksum(self._arrays, DATA_SAMPLE_BYTES)

    def _read_chunk(self, position: Position, preferred_count: int) -> BatchChunk:
        capacity = self._get_capacity()
        count = capacity or 1
        if self._is_resident:
            count = min(count, preferred_count)
        count = position.round_to_epoch_end(count, self.epoch_length)
        last_batch_size = self._size % self._step_size

        batches: Tree = None  # The mean over a full batch does not depend on the order.
        if self.epoch_length > 1:
            batches = self._get_indices(position, count, capacity or 1)
            if capacity is None:
                batches = batches[0, : self._size - position.epoch_step * self._step_size]
            if not self._is_resident:
                batches = self._transfer_samples(batches)
        arrays = DeviceBatches(
            batches,
            self._arrays if self._is_resident else None,
            capacity,
            0 if capacity is None else last_batch_size,
            self._microbatch_size if self._microbatch_size < self._step_size else None,
        )
        return BatchChunk(position, position.step + count, self.epoch_length, arrays)

    def _get_capacity(self) -> int | None:
        if self.max_capacity is None or self.epoch_length == 1:
            return self.max_capacity
        limit = max(16, _MAX_CHUNK_INDEX_COUNT // self._step_size)
        if not self._is_resident:
            step_bytes = sharding.count_bytes(self._arrays) * self._step_size // self._size
            limit = max(1, min(limit, TRANSFER_BYTES // max(1, step_bytes)))
        return min(limit, self.max_capacity)

    def _get_indices(self, position: Position, count: int, capacity: int) -> np.ndarray:
        """Return the sample indices of `count` steps, padded with zeros to `capacity` steps."""
        indices, filled = np.zeros((capacity, self._step_size), np.int32), 0
        while filled < count:
            rows = self._get_permutation(position.epoch)[position.epoch_step :][: count - filled]
            indices[filled : filled + len(rows)] = rows
            filled += len(rows)
            position = position.advance_steps(len(rows), self.epoch_length)
        return indices

    def _get_permutation(self, epoch: int) -> np.ndarray:
        if self._permutation is None or self._permutation[0] != epoch:
            order = np.arange(self.epoch_length * self._step_size, dtype=np.int32)
            order[self._size :] = 0
            if self._shuffle:
                self._generator.seed([self._seed, epoch])
                self._generator.shuffle(order[: self._size])
            self._permutation = epoch, order.reshape(self.epoch_length, self._step_size)
        return self._permutation[1]

    def _transfer_array(self, keys: Any, x: Any) -> jax.Array:
        if isinstance(x, jax.Array):
            return sharding.put_on_mesh(self.mesh, x)
        return sharding.replicate_host_array(self.mesh, _cast_leaf(keys, x))

    def _transfer_samples(self, indices: np.ndarray) -> Tree:
        """Gather `x[indices]`. Each process reads only the samples that its devices hold."""

        def transfer_leaf(keys: Any, x: np.ndarray) -> jax.Array:
            if self.mesh is None:
                return jax.device_put(_cast_leaf(keys, x[indices]))
            shape = indices.shape + x.shape[1:]
            return jax.make_array_from_callback(
                shape,
                sharding.get_batch_sharding(self.mesh, shape, indices.ndim - 1),
                lambda shard: _cast_leaf(keys, x[indices[(shard or ())[: indices.ndim]]]),
            )

        return jax.tree.map_with_path(transfer_leaf, self._arrays)


def _convert_leaf(keys: Any, leaf: Any) -> Any:
    name = conversion.format_leaf_name(keys)
    array = leaf if isinstance(leaf, jax.Array) else conversion.convert_to_numpy(name, leaf)
    if array.ndim == 0:
        raise ValueError(
            f"{name} is a scalar, with no axis of samples. Convert each list to an array with "
            "np.asarray, and let loss_fn close over constants."
        )
    if isinstance(array, np.ndarray):
        conversion.check_resolution(name, array)
    return array


def _cast_leaf(keys: Any, x: np.ndarray) -> np.ndarray:
    return conversion.cast_to_device_dtype(conversion.format_leaf_name(keys), x)


def _get_common_length(arrays: Tree) -> int:
    lengths = [(trees.format_path(p), len(x)) for p, x in trees.index_by_path(arrays).items()]
    if not lengths:
        raise ValueError(
            "data has no arrays: pass a pytree of arrays with one row for each sample, or an "
            "iterable of batches."
        )
    first_name, size = lengths[0]
    for name, length in lengths:
        if length != size:
            raise ValueError(
                f"data must have one length, but {first_name} has {size} rows and {name} has "
                f"{length}."
            )
    if not 0 < size < 2**31:
        raise ValueError(f"data has {size} samples: it needs at least one, and fewer than 2**31.")
    return size
