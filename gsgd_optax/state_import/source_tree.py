"""One view of a source, whether it is typed, boxed by Flax, or restored as dicts and lists."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.precision import storage


def raise_mismatch(detail: str) -> NoReturn:
    raise ValueError(f"source does not match the optimizer: {detail}")


def normalize_path(path: Path) -> Path:
    """Drop the `value` keys of Flax's boxes, which a restore without a target turns into dicts."""
    return normalize_path(path[:-1]) if path[-1:] == ("value",) else path


def index_leaves(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> dict[Path, Any]:
    return {normalize_path(path): x for path, x in trees.index_by_path(tree, is_leaf).items()}


def flatten_one_level(tree: Tree) -> tuple[dict[str, Any], Any]:
    """A node's children by key, and its structure. A leaf has no children."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    return {jax.tree_util.keystr(keys, simple=True): x for keys, x in pairs if keys}, structure


def is_chain(keys: Any) -> bool:
    return bool(keys) and all(key.isdecimal() for key in keys)


def get_type_name(node: Any) -> str | None:
    return type(node).__name__ if hasattr(node, "_fields") else None


def decode_array(stored: Any) -> Any:
    """One leaf of a source as an array of at least 32 bits, on the host or device that holds it."""
    if isinstance(stored, storage.QuantizedTree):
        return storage.unpack(stored)
    return stored.astype(trees.get_working_dtype(stored)) if trees.is_float(stored) else stored


@dataclasses.dataclass(frozen=True, eq=False)
class SourceNode:
    """A subtree of the source. `array` is set at a leaf: an array, or one `QuantizedTree`."""

    path: Path
    children: dict[str, "SourceNode"] = dataclasses.field(default_factory=dict)
    array: Any = None
    type_name: str | None = None  # That of a NamedTuple.

    @classmethod
    def from_arrays(cls, path: Path, arrays: dict[Path, Any]) -> "SourceNode":
        """A node whose `arrays` are those given."""
        if () in arrays:
            return cls(path, array=arrays[()])
        groups: dict[str, dict[Path, Any]] = {}
        for (key, *rest), array in arrays.items():
            groups.setdefault(key, {})[tuple(rest)] = array
        return cls(path, {key: cls.from_arrays((*path, key), x) for key, x in groups.items()})

    @property
    def name(self) -> str:
        return "/".join(("source", *self.path))

    @functools.cached_property
    def arrays(self) -> dict[Path, Any]:
        """The leaves, by their normalized paths from this node."""
        if self.array is not None:
            return {(): self.array}
        return {
            normalize_path((key, *path)): array
            for key, child in self.children.items()
            for path, array in child.arrays.items()
        }

    @property
    def fields(self) -> dict[str, "SourceNode"]:
        """The children that have leaves. The others are absent from some kinds of checkpoint."""
        return {key: child for key, child in self.children.items() if child.arrays}

    def __getitem__(self, key: str) -> "SourceNode":
        return self.children.get(key) or SourceNode((*self.path, key))

    def has_only_fields(self, *names: str) -> bool:
        return bool(self.fields) and self.fields.keys() <= set(names)

    def get_scalar(self) -> Any:
        if self.arrays.keys() != {()} or np.shape(self.arrays[()]) != ():
            shapes = [np.shape(x) for x in self.arrays.values()]
            raise_mismatch(
                f"{self.name} must be one scalar, got the shapes {shapes}. If the state is "
                "replicated by pmap or batched by vmap, import one index of its leading axis."
            )
        return np.asarray(self.arrays[()]).item()

    def to_dicts(self) -> Any:
        return (
            {key: x.to_dicts() for key, x in self.fields.items()} if self.children else self.array
        )

    def iterate_nodes(self) -> Iterator["SourceNode"]:
        yield self
        for child in self.children.values():
            yield from child.iterate_nodes()

    def with_children(self, children: Any) -> "SourceNode":
        """A node at this path, from nested dicts and lists of nodes. A None is left out."""
        if isinstance(children, SourceNode):
            return children
        items = children.items() if isinstance(children, dict) else enumerate(children)
        return SourceNode(
            self.path, {str(k): self.with_children(x) for k, x in items if x is not None}
        )

    def replace_children(self, /, **children: Any) -> "SourceNode":
        new = self.with_children(self.children | children).children
        return dataclasses.replace(self, children=new)

    def map_nodes(self, function: Callable[["SourceNode"], "SourceNode"]) -> "SourceNode":
        """Replace each node by `function(node)`, after its children, in the order of a chain."""
        keys = sorted(self.children, key=int) if is_chain(self.children) else self.children
        children = {key: self.children[key].map_nodes(function) for key in keys}
        return function(dataclasses.replace(self, children=children))

    def map_arrays(self, function: Callable[[Path, Any], Any], path: Path = ()) -> "SourceNode":
        """Replace each leaf by `function(normalized path, leaf)`. None removes it."""
        if self.array is not None:
            return SourceNode(self.path, array=function(normalize_path(path), self.array))
        children = {key: x.map_arrays(function, (*path, key)) for key, x in self.children.items()}
        return dataclasses.replace(self, children=children)


def read_source(tree: Tree, path: Path = ()) -> SourceNode:
    if jax.tree_util.all_leaves([tree]):
        array = tree if isinstance(tree, jax.Array) else np.asarray(tree)
        if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
            raise TypeError(
                f"{SourceNode(path).name} must be an array or a pytree of arrays, got "
                f"{type(tree).__name__}: pass an optimizer's state, restored from its file."
            )
        return SourceNode(path, array=array)
    children = {key: read_source(x, (*path, key)) for key, x in flatten_one_level(tree)[0].items()}
    node = SourceNode(path, children, type_name=get_type_name(tree))
    if "block_bounds" in node.fields and node.has_only_fields("codes", "block_bounds"):
        return combine_codes(node, "block_bounds", storage.QuantizedTree)
    return node


def combine_codes(node: SourceNode, scale_key: str, combine: Any) -> SourceNode:
    """An int8 buffer as one tree, with the codes and the scales of each leaf combined."""
    scales = node[scale_key]

    def combine_leaf(path: Path, codes: Any) -> Any:
        if path not in scales.arrays:
            raise_mismatch(f"{scales.name} has no array for {trees.format_path(path)}.")
        return combine(codes, scales.arrays[path])

    return dataclasses.replace(node["codes"].map_arrays(combine_leaf), path=node.path)
