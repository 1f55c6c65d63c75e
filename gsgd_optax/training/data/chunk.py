"""The unit of data for one dispatch: the batches of consecutive steps."""

import abc
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from gsgd_optax.core.trees import Tree


class Position(NamedTuple):
    """The number of steps taken, of epochs completed, and of steps taken in the current epoch."""

    step: int = 0
    epoch: int = 0
    epoch_step: int = 0

    def advance_steps(self, step_count: int, epoch_length: int) -> "Position":
        epoch_count, epoch_step = divmod(self.epoch_step + step_count, epoch_length)
        return Position(self.step + step_count, self.epoch + epoch_count, epoch_step)

    def round_to_epoch_end(self, step_count: int, epoch_length: int) -> int:
        """Reduce `step_count` so that, if it completes any epoch, it ends with one."""
        end = self.advance_steps(step_count, epoch_length)
        return step_count - end.epoch_step if end.epoch > self.epoch else step_count


class Microbatches(NamedTuple):
    """The batches of one accumulated step. Each group stacks batches of one shape on axis 0."""

    groups: tuple[Tree, ...]


def count_samples(batch: Tree) -> int:
    """Return the length of the first array that is not a scalar."""
    return next((x.shape[0] for x in jax.tree.leaves(batch) if x.ndim), 1)


def _make_static_field(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceBatches:
    """The device arrays of a chunk.

    Attributes:
        batches: One step's batch or, if `capacity` is set, that many stacked on axis 0. With
            `dataset` it holds sample indices, or is None for the full batch.
        dataset: All samples, if they are on the device.
        capacity: The most steps in one dispatch, or None for a single step with no loop.
        last_batch_size: If not 0, an epoch's last batch is padded and has this many samples.
        microbatch_size: If set, each batch is split into microbatches of this size.
    """

    batches: Tree
    dataset: Tree = None
    capacity: int | None = _make_static_field(None)
    last_batch_size: int = _make_static_field(0)
    microbatch_size: int | None = _make_static_field(None)

    def call_on_batch(self, offset: Any, ends_epoch: Any, function: Callable[[Tree], Any]) -> Any:
        """Return `function(batch)`. Only `function` is compiled again for a short last batch."""
        selected = self.batches
        if self.capacity is not None:
            selected = jax.tree.map(
                lambda x: jax.lax.dynamic_index_in_dim(x, offset, keepdims=False), selected
            )
        if not self.last_batch_size:
            return function(self._assemble_batch(selected))
        truncated = jax.tree.map(lambda x: x[: self.last_batch_size], selected)
        return jax.lax.cond(
            ends_epoch,
            lambda: function(self._assemble_batch(truncated)),
            lambda: function(self._assemble_batch(selected)),
        )

    def _assemble_batch(self, selected: Tree) -> Tree:
        batch = self.dataset if selected is None else selected
        if self.dataset is not None and selected is not None:
            batch = jax.tree.map(
                lambda x: x.at[selected].get(mode="promise_in_bounds", wrap_negative_indices=False),
                self.dataset,
            )
        return batch if self.microbatch_size is None else _split_batch(batch, self.microbatch_size)


def _split_batch(batch: Tree, size: int) -> Microbatches:
    count, remainder = divmod(count_samples(batch), size)
    complete = jax.tree.map(lambda x: x[: count * size].reshape(count, size, *x.shape[1:]), batch)
    partial = jax.tree.map(lambda x: x[None, count * size :], batch)
    return Microbatches((complete,) * (count > 0) + (partial,) * (remainder > 0))


class BatchChunk(NamedTuple):
    """The steps from `start` to `end_step`. `has_first_shape` refers to a stream's first step."""

    start: Position
    end_step: int
    epoch_length: int
    arrays: DeviceBatches
    has_first_shape: bool = True

    def get_position(self, step: int) -> Position:
        return self.start.advance_steps(step - self.start.step, self.epoch_length)


class BatchSource(abc.ABC):
    """Supplies a run's batches in chunks.

    Attributes:
        epoch_length: The steps in an epoch, or None if that is not known in advance.
        settings: The arguments that determine the order of the batches.
        max_capacity: The most steps in a chunk, or None to dispatch each step by itself.
        iterator: The user's iterator if the data can be read only once, else None.
        step_limit: The step at which the run ends. `iterator` is not read beyond it.
    """

    epoch_length: int | None = None
    settings: dict[str, Any]
    mesh: Mesh | None
    max_capacity: int | None = None
    iterator: Iterator[Any] | None = None
    step_limit: int | None = None
    # The loop reads one chunk ahead, so a run that diverged may be resumed in the previous one.
    _chunks: tuple[BatchChunk, ...] = ()
    _deferred_error: Exception | None = None

    def get_chunk(self, position: Position, preferred_count: int) -> BatchChunk | None:
        """Return a chunk that has the step at `position`, or None if the data is exhausted."""
        if found := [x for x in self._chunks if x.start.step <= position.step < x.end_step]:
            return found[0]
        error, self._deferred_error = self._deferred_error, None
        if error is not None:
            raise error
        self._chunks = tuple(x for x in self._chunks if x.end_step == position.step)
        chunk = self._read_chunk(position, preferred_count)
        self._chunks += (chunk,) if chunk else ()
        return chunk

    def prefetch_chunk(self, position: Position, preferred_count: int) -> bool:
        """Start the transfer of the chunk at `position`. Return whether the data continues."""
        try:
            return self.get_chunk(position, preferred_count) is not None
        except Exception as error:  # The run may stop before it needs this chunk.
            self._deferred_error = error
            return True

    def restart_reading(self) -> None:
        """Prepare to supply the batches again from step 0."""
        self._chunks = ()

    def get_placeholder_batches(self) -> DeviceBatches | None:
        """If batch shapes may vary and steps run in a loop, return arrays of the first shape."""
        return None

    def seek_position(self, position: Position, state: Any, exhausted_length: int = 0) -> Position:
        """Prepare to continue a run, and return the position at which it continues."""
        return position

    def get_iterator_state(self, position: Position) -> Any:
        """Return the `state` for a later call of `seek_position` with `position`."""
        return None

    def is_reproducible(self) -> bool:
        """Whether the same data has the same checksum when it is opened again."""
        return True

    @abc.abstractmethod
    def get_batch_type(self) -> Tree:
        """Return the shapes and dtypes of a batch that `loss_fn` will receive."""

    @abc.abstractmethod
    def get_first_batches(self, max_count: int) -> list[Tree]:
        """Return some batches of the first step on the devices, each of `get_batch_type`."""

    @abc.abstractmethod
    def compute_checksum(self) -> int:
        """Return a checksum that identifies the data."""

    @abc.abstractmethod
    def _read_chunk(self, position: Position, preferred_count: int) -> BatchChunk | None: ...
