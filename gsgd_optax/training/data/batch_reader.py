"""Sequential reading of an iterable of batches, with a position that can be restored."""

import collections
import copy
import numbers
import re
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
_ADDRESS_PATTERN = re.compile(rb" at 0x[0-9a-fA-F]+>")


class HostBatch(NamedTuple):
    """A flattened batch. Batches with equal `signature` share a compilation."""

    leaves: list[Any]
    signature: tuple[Any, list[Any]]

    @classmethod
    def from_leaves(cls, structure: Any, leaves: list[Any]) -> "HostBatch":
        return cls(leaves, (structure, [(x.shape, x.dtype) for x in leaves]))

    def unflatten(self) -> Tree:
        return self.signature[0].unflatten(self.leaves)


class IteratorState(NamedTuple):
    """The result of an iterator's `get_state` after `batch_count` batches of `epoch`."""

    epoch: int
    batch_count: int
    state: Any


class BatchReader:
    """Reads one epoch at a time. `batch_count` batches of `epoch` have been read."""

    def __init__(self, make_iterator: Callable[[int], Iterator[Any]]) -> None:
        self._make_iterator = make_iterator
        self._states: collections.deque[IteratorState] = collections.deque(
            maxlen=_STORED_STATE_COUNT
        )
        self._names: dict[Any, list[str]] = {}
        self._numpy_signature: Any = None
        self.start_epoch(0)

    def start_epoch(self, epoch: int) -> None:
        self.epoch, self.batch_count = epoch, 0
        self._iterator = self._make_iterator(epoch)
        self._has_ended = False
        self.record_state()

    def read_batch(self) -> HostBatch | None:
        """Return None at the end of the epoch."""
        batch = self._advance()
        return None if batch is _END else self._convert_batch(batch)

    def skip_to(self, batch_count: int) -> None:
        while self.batch_count < batch_count and self._advance() is not _END:
            pass

    def record_state(self) -> None:
        """Remember the iterator's state, if it has one, so that resuming need not read to here."""
        if hasattr(self._iterator, "get_state") and hasattr(self._iterator, "set_state"):
            state = copy.deepcopy(self._iterator.get_state())
            self._states.append(IteratorState(self.epoch, self.batch_count, state))

    def find_state(self, epoch: int, batch_count: int) -> IteratorState | None:
        """Return the latest recorded state that is not past the given position."""
        earlier = (s for s in self._states if s.epoch == epoch and s.batch_count <= batch_count)
        return max(earlier, key=lambda state: state.batch_count, default=None)

    def restore_state(self, stored: IteratorState | None) -> bool:
        """Return whether the iterator was moved to `stored`."""
        if stored is None or not hasattr(self._iterator, "set_state"):
            return False
        state, current = copy.deepcopy(stored.state), self._states[-1].state
        if isinstance(state, bytes) and isinstance(current, bytes):
            # Grain compares the repr of its source, which by default has the object's address.
            addresses = iter(_ADDRESS_PATTERN.findall(current))
            state = _ADDRESS_PATTERN.sub(lambda match: next(addresses, match[0]), state)
        self._iterator.set_state(state)
        self.batch_count, self._has_ended = stored.batch_count, False
        self._states.clear()
        self._states.append(stored)
        return True

    def _advance(self) -> Any:
        batch = _END if self._has_ended else next(self._iterator, _END)
        self._has_ended = batch is _END
        self.batch_count += not self._has_ended
        return batch

    def _convert_batch(self, batch: Any) -> HostBatch:
        """Copy a batch, because a source may reuse its buffers."""
        if self._numpy_signature is not None:
            leaves, structure = trees.flatten(batch)
            types = [(x.shape, x.dtype) if type(x) is np.ndarray else None for x in leaves]
            if (structure, types) == self._numpy_signature:  # It needs no check and no cast.
                return HostBatch([leaf.copy() for leaf in leaves], self._numpy_signature)

        batch = jax.tree.map(conversion.expand_columns, batch, is_leaf=_is_number_list)
        leaves, structure = jax.tree.flatten(batch, _is_number_list)
        is_numpy = set(map(type, leaves)) == {np.ndarray}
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
