"""Sequential reading of an iterable of batches, with a position that can be restored."""

import collections
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training.data import conversion
from gsgd_optax.training.data.array_source import format_leaf_name

_END = object()
_STORED_STATE_COUNT = 8


class HostBatch(NamedTuple):
    """A flattened batch. Batches with equal `signature` share a compilation."""

    leaves: list[Any]
    signature: tuple[Any, tuple[Any, ...]]

    @classmethod
    def from_leaves(cls, structure: Any, leaves: list[Any]) -> "HostBatch":
        return cls(leaves, (structure, tuple([(x.shape, x.dtype) for x in leaves])))

    def unflatten(self) -> Tree:
        return self.signature[0].unflatten(self.leaves)


class IteratorState(NamedTuple):
    """The result of a Grain iterator's `get_state` after `batch_count` batches of `epoch`."""

    epoch: int
    batch_count: int
    state: Any
    is_bytes: bool


class BatchReader:
    """Reads one epoch at a time, and looks ahead by at most one batch."""

    def __init__(self, make_iterator: Callable[[int], Iterator[Any]]) -> None:
        self._make_iterator = make_iterator
        self._states: collections.deque[IteratorState] = collections.deque(
            maxlen=_STORED_STATE_COUNT
        )
        self._names: dict[Any, list[str]] = {}
        self._numpy_signature: Any = None
        self.start_epoch(0)

    def start_epoch(self, epoch: int) -> None:
        self.epoch, self._batch_count = epoch, 0
        self._iterator = self._make_iterator(epoch)
        self._next_batch: HostBatch | None = None
        self._has_ended = False

    def peek_batch(self) -> HostBatch | None:
        """Return the next batch without consuming it, or None at the end of the epoch."""
        if self._next_batch is None and (batch := self._advance()) is not _END:
            self._next_batch = self._convert_batch(batch)
        return self._next_batch

    def read_batch(self) -> HostBatch | None:
        batch, self._next_batch = self.peek_batch(), None
        return batch

    def record_state(self) -> None:
        """Remember the iterator's state, if it has one, so that `seek` need not read up to here."""
        if hasattr(self._iterator, "get_state") and hasattr(self._iterator, "set_state"):
            state = self._iterator.get_state()
            is_bytes = isinstance(state, bytes)
            state = state.decode() if is_bytes else state
            self._states.append(IteratorState(self.epoch, self._batch_count, state, is_bytes))

    def find_state(self, epoch: int, batch_count: int) -> IteratorState | None:
        """Return the latest recorded state that is not past the given position."""
        earlier = (s for s in self._states if s.epoch == epoch and s.batch_count <= batch_count)
        return max(earlier, key=lambda state: state.batch_count, default=None)

    def seek(self, epoch: int, batch_count: int, stored: IteratorState | None) -> None:
        """Move forward, so that `batch_count` batches of `epoch` have been consumed."""
        if epoch != self.epoch:
            self.start_epoch(epoch)
        if stored is not None and hasattr(self._iterator, "set_state"):
            self._iterator.set_state(stored.state.encode() if stored.is_bytes else stored.state)
            self._batch_count, self._next_batch, self._has_ended = stored.batch_count, None, False
            self._states.append(stored)
        if self._batch_count <= batch_count:
            self._next_batch = None
        while self._batch_count < batch_count and self._advance() is not _END:
            pass

    def _advance(self) -> Any:
        batch = _END if self._has_ended else next(self._iterator, _END)
        self._has_ended = batch is _END
        self._batch_count += not self._has_ended
        return batch

    def _convert_batch(self, batch: Any) -> HostBatch:
        """Copy a batch, because a source may reuse its buffers."""
        if self._numpy_signature is not None:
            leaves, structure = trees.flatten(batch)
            if _are_numpy_arrays(leaves):
                signature = HostBatch.from_leaves(structure, leaves).signature
                if signature == self._numpy_signature:  # It needs no check and no cast.
                    return HostBatch([leaf.copy() for leaf in leaves], self._numpy_signature)

        batch = jax.tree.map(conversion.expand_columns, batch, is_leaf=_is_number_list)
        leaves, structure = jax.tree.flatten(batch, _is_number_list)
        is_numpy = _are_numpy_arrays(leaves)
        names = self._names.get(structure)
        if names is None:
            names = self._names[structure] = _check_first_batch(batch)
        for index, (name, leaf) in enumerate(zip(names, leaves, strict=True)):
            if not isinstance(leaf, jax.Array):
                array = conversion.convert_to_numpy(name, leaf)
                leaves[index] = conversion.cast_to_device_dtype(name, array, copy=True)
        converted = HostBatch.from_leaves(structure, leaves)
        self._numpy_signature = converted.signature if is_numpy else None
        return converted


def _are_numpy_arrays(leaves: list[Any]) -> bool:
    return set(map(type, leaves)) == {np.ndarray}


def _is_number_list(node: Any) -> bool:
    """Whether `node` is an array written as nested lists, as Hugging Face datasets yield them."""
    if type(node) is not list or not node:
        return False
    return isinstance(node[0], numbers.Number | str) or _is_number_list(node[0])


def _check_first_batch(batch: Tree) -> list[str]:
    """Return the name of each leaf, after the checks that are too slow for every batch."""
    named = [(format_leaf_name(k), x) for k, x in jax.tree.leaves_with_path(batch, _is_number_list)]
    if not named:
        raise ValueError(f"data yielded {batch!r}, which has no arrays: yield a pytree of arrays.")
    for name, leaf in named:
        if not isinstance(leaf, jax.Array):
            array = conversion.convert_to_numpy(name, leaf)
            # In a few rows, two values of some column may be this close by chance.
            if array.ndim and len(array) >= 4 and trees.is_float(array):
                conversion.check_resolution(name, array)
    return [name for name, _ in named]
