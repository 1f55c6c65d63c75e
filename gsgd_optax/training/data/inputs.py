"""Interpretation of the `data` argument as arrays of samples or as a stream of batches."""

import array
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.core.validation import check_count
from gsgd_optax.training.data.array_source import ArraySource
from gsgd_optax.training.data.chunk import BatchSource
from gsgd_optax.training.data.conversion import expand_columns, is_frame, is_instance_of
from gsgd_optax.training.data.step_reader import StepReader
from gsgd_optax.training.data.stream_source import StreamSource

# A shorter sequence of similar arrays is read as a pytree, such as [x, y, weights].
_MIN_ITEM_COUNT = 8


def open_source(
    data: Any,
    batch_size: int | None,
    accumulation_steps: int,
    shuffle: bool,
    seed: int,
    trace_loss: Callable[[Tree], Any],
    mesh: Mesh | None = None,
    live_source: BatchSource | None = None,
) -> BatchSource:
    """Return the source for `data`, which is `live_source` if that has been reading it.

    `trace_loss(batch_type)` tells how to read a DataFrame.
    """
    check_count(0, seed=seed)
    if seed >= 2**32:
        raise ValueError(f"seed must be below 2**32, got {seed}")
    check_count(accumulation_steps=accumulation_steps)
    if batch_size is not None:
        check_count(batch_size=batch_size)
        batch_size = int(batch_size)
    accumulation_steps, shuffle, seed = int(accumulation_steps), bool(shuffle), int(seed)

    settings = {"seed": seed, "accumulation_steps": accumulation_steps}
    if live_source and live_source.iterator is data and live_source.settings == settings:
        live_source.mesh = mesh
        return live_source
    if _is_hugging_face_dataset(data) and batch_size is not None:
        make_iterator = functools.partial(_iterate_samples, data, batch_size, shuffle, seed)
        settings |= {"batch_size": batch_size, "shuffle": shuffle}
        return StreamSource(StepReader(make_iterator, accumulation_steps), settings, mesh)
    if _is_stream(data, batch_size):
        reader = StepReader(functools.partial(_iterate_batches, data), accumulation_steps)
        iterator = data if isinstance(data, Iterator) else None
        samples = getattr(getattr(data, "dataset", None), "tensors", None)  # Of a TensorDataset.
        return StreamSource(reader, settings, mesh, iterator, samples)

    def open_arrays(splits_frames: bool) -> ArraySource:
        arrays = jax.tree.map(functools.partial(_expand_dataset, splits_frames), data)
        return ArraySource(arrays, batch_size, accumulation_steps, shuffle, seed, mesh)

    if not any(map(is_frame, jax.tree.leaves(data))):
        return open_arrays(False)
    try:  # A DataFrame is a matrix if loss_fn accepts one, and otherwise a dict of columns.
        source = open_arrays(False)
        trace_loss(source.get_batch_type())
    except Exception:
        source = open_arrays(True)
        trace_loss(source.get_batch_type())
    return source


def _is_hugging_face_dataset(data: Any) -> bool:
    return any(is_instance_of(data, "datasets", name) for name in ("Dataset", "IterableDataset"))


def _expand_dataset(splits_frames: bool, node: Any) -> Tree:
    if is_instance_of(node, "torch.utils.data", "TensorDataset"):
        return node.tensors
    is_torch_dataset = is_instance_of(node, "torch.utils.data", "Dataset")
    if is_torch_dataset or _is_hugging_face_dataset(node):
        raise TypeError(
            f"data has a {type(node).__name__}, which yields single samples. Pass an iterable of "
            "batches as data, such as torch.utils.data.DataLoader(dataset, batch_size=32)."
        )
    return node if is_frame(node) and not splits_frames else expand_columns(node)


def _is_stream(data: Any, batch_size: int | None) -> bool:
    if _is_item_sequence(data):
        _check_batch_list(data, batch_size)
        return True
    is_array = hasattr(data, "__array__") or isinstance(data, range | array.array | str | bytes)
    is_container = isinstance(data, Mapping) or not jax.tree_util.all_leaves([data])
    if is_array or is_container or not hasattr(data, "__iter__"):
        return False
    if batch_size is not None:
        raise ValueError(
            f"batch_size={batch_size} applies to arrays, but data is a {type(data).__name__}, "
            "whose items are used as batches. Set the batch size there, and remove batch_size."
        )
    if _is_hugging_face_dataset(data):
        row: dict[str, Any] = next(iter(data.with_format("numpy")), {})
        if any(np.ndim(column) == 0 for column in row.values()):
            raise ValueError(
                "data is a Hugging Face dataset whose rows are single samples: pass batch_size."
            )
    return True


def _is_item_sequence(data: Any) -> bool:
    """Whether `data` lists samples or batches, as opposed to being a pytree of columns."""
    if type(data) not in (list, tuple) or not data:
        return False
    first, last = (trees.flatten(item)[1] for item in (data[0], data[-1]))
    is_nested = isinstance(data[0], tuple | list | dict)
    if first != last or not (is_nested or hasattr(data[0], "shape")):
        return False
    is_list, is_long = isinstance(data, list), len(data) >= _MIN_ITEM_COUNT
    return is_list + is_nested + is_long >= 2


def _check_batch_list(data: Any, batch_size: int | None) -> None:
    shapes = [np.shape(leaf) for leaf in trees.flatten(data[0])[0]]
    has_sample_axis = len({shape[:1] for shape in shapes}) == 1 and max(map(len, shapes)) > 1
    if batch_size is not None or not has_sample_axis:
        raise ValueError(
            f"data is a {type(data).__name__} of {len(data)} items with shapes {shapes[:4]}, and "
            f"batch_size={batch_size}. If the items are samples, stack them: "
            "jax.tree.map(lambda *rows: np.stack(rows), *data). If they are batches, pass "
            "collections.deque(data) and no batch_size. If they are columns, pass a dict."
        )


def _iterate_batches(data: Any, epoch: int) -> Iterator[Any]:
    batch_sampler = getattr(data, "batch_sampler", None)
    samplers = (getattr(owner, "sampler", None) for owner in (data, batch_sampler))
    for owner in {id(x): x for x in (data, batch_sampler, *samplers)}.values():
        if owner is not None and hasattr(owner, "set_epoch"):
            owner.set_epoch(epoch)
    return iter(data)


def _iterate_samples(
    dataset: Any, batch_size: int, shuffle: bool, seed: int, epoch: int
) -> Iterator[Any]:
    if shuffle:
        # In memory, because the default would write an index file to the cache for each epoch.
        options = {"keep_in_memory": True} if is_instance_of(dataset, "datasets", "Dataset") else {}
        dataset = dataset.shuffle(generator=np.random.default_rng([seed, epoch]), **options)
    return dataset.iter(batch_size)
