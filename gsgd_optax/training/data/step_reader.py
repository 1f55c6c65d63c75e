"""Sequential reading of an iterable of batches, with a position that can be restored."""

import collections
import copy
import itertools
import numbers
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training.data import conversion
from gsgd_optax.training.data.chunk import Microbatches

_END = object()
_STORED_STATE_COUNT = 8
_ADDRESS_PATTERN = re.compile(rb" at 0x[0-9a-fA-F]+>")


class HostBatch(NamedTuple):
    """A flattened batch. Batches with equal `signature` share a compilation."""

    leaves: list[Any]
    signature: tuple[Any, list[Any]]

    @classmethod
    def from_leaves(cls, leaves: list[Any], structure: Any) -> "HostBatch":
        return cls(leaves, (structure, [(x.shape, x.dtype) for x in leaves]))

    def build_tree(self) -> Tree:
        return self.signature[0].unflatten(self.leaves)


class IteratorState(NamedTuple):
    """The result of an iterator's `get_state` after `batch_count` batches of `epoch`."""

    epoch: int
    batch_count: int
    state: Any


class StepReader:
    """Reads the batches of one epoch, and groups those of each step.

    Attributes:
        buffer: The steps that were read and are not yet in a chunk. The caller removes them.
    """

    def __init__(
        self, make_iterator: Callable[[int], Iterator[Any]], accumulation_steps: int
    ) -> None:
        self._make_iterator, self.accumulation_steps = make_iterator, accumulation_steps
        self._states = collections.deque[IteratorState](maxlen=_STORED_STATE_COUNT)
        self._checked_structures: set[Any] = set()
        self._numpy_signature: Any = None
        self.start_epoch(0)

    def start_epoch(self, epoch: int) -> None:
        self.epoch, self._batch_count, self._has_ended = epoch, 0, False
        self.buffer: list[HostBatch] = []
        self._microbatches: list[HostBatch] = []  # Kept if an exception interrupts a step's reads.
        self._iterator = self._make_iterator(epoch)
        self.record_state()

    def peek_step(self, index: int = 0) -> HostBatch | None:
        """Return `buffer[index]`, which is read if it is the next, or None at the epoch's end."""
        if index < len(self.buffer):
            return self.buffer[index]
        step = self._read_batch() if self.accumulation_steps == 1 else self._read_microbatches()
        if step is not None:
            self.buffer.append(step)
        return step

    def seek_step(self, epoch_step: int, stored: IteratorState | None) -> None:
        """Move to a step of this epoch: to `stored` if that is possible, and then by reading."""
        if stored is not None and hasattr(self._iterator, "set_state"):
            self._restore_state(stored)
        elif epoch_step == 0:
            return
        self.buffer.clear()
        batch_count = epoch_step * self.accumulation_steps
        while self._batch_count < batch_count and self._get_next_item() is not _END:
            pass

    def record_state(self) -> None:
        """Remember the iterator's state, if it has one, so that resuming need not read to here."""
        if hasattr(self._iterator, "get_state") and hasattr(self._iterator, "set_state"):
            state = copy.deepcopy(self._iterator.get_state())
            self._states.append(IteratorState(self.epoch, self._batch_count, state))

    def find_state(self, epoch: int, epoch_step: int) -> IteratorState | None:
        """Return the latest recorded state that is not past the given position."""
        batch_count = epoch_step * self.accumulation_steps
        earlier = (s for s in self._states if s.epoch == epoch and s.batch_count <= batch_count)
        return max(earlier, key=lambda state: state.batch_count, default=None)

    def _restore_state(self, stored: IteratorState) -> None:
        state, current = copy.deepcopy(stored.state), self._states[-1].state
        if isinstance(state, bytes) and isinstance(current, bytes):
            # Grain compares the repr of its source, which by default has the object's address.
            addresses = iter(_ADDRESS_PATTERN.findall(current))
            state = _ADDRESS_PATTERN.sub(lambda match: next(addresses, match[0]), state)
        self._iterator.set_state(state)  # type: ignore[attr-defined]
        self._batch_count, self._has_ended = stored.batch_count, False
        self._states.clear()
        self._states.append(stored)

    def _get_next_item(self) -> Any:
        batch = _END if self._has_ended else next(self._iterator, _END)
        self._has_ended = batch is _END
        self._batch_count += not self._has_ended
        return batch

    def _read_microbatches(self) -> HostBatch | None:
        while len(self._microbatches) < self.accumulation_steps and (batch := self._read_batch()):
            self._microbatches.append(batch)
        batches, self._microbatches = self._microbatches, []
        groups = tuple(
            jax.tree.map(_stack_arrays, *(batch.build_tree() for batch in group))
            for _, group in itertools.groupby(batches, lambda batch: batch.signature)
        )
        return HostBatch.from_leaves(*trees.flatten(Microbatches(groups))) if groups else None

    def _read_batch(self) -> HostBatch | None:
        """Return a copy of the next batch, because a source may reuse its buffers."""
        batch = self._get_next_item()
        if batch is _END:
            return None
        if self._numpy_signature is not None:
            leaves, structure = jax.tree_util.tree_flatten(batch)
            types = [(x.shape, x.dtype) if type(x) is np.ndarray else None for x in leaves]
            if (structure, types) == self._numpy_signature:  # It needs no check and no cast.
                return HostBatch([leaf.copy() for leaf in leaves], self._numpy_signature)

        batch = jax.tree.map(conversion.expand_columns, batch, is_leaf=_is_number_list)
        named, structure = jax.tree.flatten_with_path(batch, _is_number_list)
        if not named:
            raise ValueError(
                f"data yielded {batch!r}, which has no arrays: yield a pytree of arrays."
            )
        is_first = structure not in self._checked_structures
        self._checked_structures.add(structure)
        converted = HostBatch.from_leaves([_convert_leaf(*x, is_first) for x in named], structure)
        is_numpy = all(type(x) is np.ndarray for _, x in named)
        self._numpy_signature = converted.signature if is_numpy else None
        return converted


def is_in_host_memory(x: Any) -> bool:
    if not isinstance(x, jax.Array):
        return True
    return not trees.is_key(x) and [device.platform for device in x.devices()] == ["cpu"]


def _stack_arrays(*arrays: Any) -> Any:
    return (np if all(map(is_in_host_memory, arrays)) else jnp).stack(arrays)


def _is_number_list(node: Any) -> bool:
    """Whether `node` is an array written as nested lists, as Hugging Face datasets yield them."""
    if type(node) is not list or not node:
        return False
    return isinstance(node[0], numbers.Number | str) or _is_number_list(node[0])


def _convert_leaf(keys: Any, leaf: Any, checks_resolution: bool) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    name = conversion.format_leaf_name(keys)
    array = conversion.convert_to_numpy(name, leaf)
    # In a few rows, two values of some column may be this close by chance.
    if checks_resolution and array.ndim and len(array) >= 4:
        conversion.check_resolution(name, array)
    return conversion.cast_to_device_dtype(name, array, copy=True)
