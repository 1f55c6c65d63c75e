"""One view of a source, whether it is typed, boxed by Flax, or restored as dicts and lists."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.precision.storage import QuantizedTree


def raise_mismatch(detail: str) -> NoReturn:
    raise ValueError(f"source does not match the optimizer: {detail}")


def normalize_path(path: Path) -> Path:
    """Drop the `value` keys of Flax's boxes, which a restore without a target turns into dicts."""
    return normalize_path(path[:-1]) if path[-1:] == ("value",) else path


def get_sort_key(key: str) -> str:
    """Sort indices by their value and names alphabetically. A restore keeps no other order."""
    return key.zfill(10) if key.isdecimal() else key


def flatten_one_level(tree: Tree) -> tuple[dict[str, Any], Any]:
    """A node's children by key, and its structure. A leaf has no children."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    return {jax.tree_util.keystr(keys, simple=True): x for keys, x in pairs if keys}, structure


def is_chain(keys: Collection[str]) -> bool:
    return bool(keys) and all(key.isdecimal() for key in keys)


@dataclasses.dataclass(frozen=True, eq=False)
class SourceNode:
    """A subtree of the source. `array` is set at a leaf: an array, or one `QuantizedTree`."""

    path: Path = ()  # In the original source, also after a conversion has moved the node.
    children: dict[str, "SourceNode"] = dataclasses.field(default_factory=dict)
    array: Any = None
    type_name: str | None = None  # That of a NamedTuple.

    @classmethod
    def from_arrays(cls, path: Path, arrays: dict[Path, Any]) -> "SourceNode":
        """A node whose `arrays` are those given."""
        if arrays.keys() == {()}:
            return cls(path, array=arrays[()])
        groups: dict[str, dict[Path, Any]] = defaultdict(dict)
        for keys, array in arrays.items():
            groups[keys[0] if keys else "value"][keys[1:]] = array  # Undoes `normalize_path`.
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
        """A child, or an empty node if there is none."""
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
        """The array, out of any box that holds it, or nested dicts of arrays."""
        if self.arrays.keys() == {()}:
            return self.arrays[()]
        return {key: x.to_dicts() for key, x in self.fields.items()}

    def iterate_nodes(self) -> Iterator["SourceNode"]:
        yield self
        for child in self.children.values():
            yield from child.iterate_nodes()

    def replace_children(self, /, **children: Tree) -> "SourceNode":
        """This node with other children, each of which is what `read_source` takes."""
        new = {key: read_source(x, (*self.path, key)) for key, x in children.items()}
        return dataclasses.replace(self, children=self.children | new)

    def map_nodes(self, function: Callable[["SourceNode"], "SourceNode"]) -> "SourceNode":
        """Replace each inner node by `function(node)`, after its children."""
        children = {key: x.map_nodes(function) for key, x in self.children.items()}
        return function(dataclasses.replace(self, children=children)) if children else self

    def map_fields(self, function: Callable[..., Any], names: Collection[str]) -> "SourceNode":
        """Replace each outermost node with one of these names by `function(name, node)`."""
        children = {
            key: function(key, x) if key in names else x.map_fields(function, names)
            for key, x in self.children.items()
        }
        return dataclasses.replace(self, children=children)

    def map_arrays(self, function: Callable[[Path, Any], Any], path: Path = ()) -> "SourceNode":
        """Replace each leaf by `function(normalized path, leaf)`. None removes it."""
        if self.array is not None:
            return SourceNode(self.path, array=function(normalize_path(path), self.array))
        children = {key: x.map_arrays(function, (*path, key)) for key, x in self.children.items()}
        return dataclasses.replace(self, children=children)


def read_source(tree: Tree, path: Path = ()) -> SourceNode:
    """The node of a pytree, whose leaves are arrays, numbers or nodes."""
    if isinstance(tree, SourceNode):
        return tree
    if jax.tree_util.all_leaves([tree]):
        array = tree if isinstance(tree, jax.Array) else np.asarray(tree)
        if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
            raise TypeError(
                f"{SourceNode(path).name} must be an array or a pytree of arrays, got "
                f"{type(tree).__name__}: pass an optimizer's state, restored from its file."
            )
        return SourceNode(path, array=array)
    subtrees = flatten_one_level(tree)[0]
    children = {x: read_source(subtrees[x], (*path, x)) for x in sorted(subtrees, key=get_sort_key)}
    type_name = type(tree).__name__ if hasattr(tree, "_fields") else None
    return combine_codes(SourceNode(path, children, None, type_name), "block_bounds", QuantizedTree)


def combine_codes(node: SourceNode, scale_key: str, combine: Callable[..., Any]) -> SourceNode:
    """Make an int8 buffer one tree of `combine(codes, scales)`. Any other node is unchanged."""
    scales = node[scale_key]
    if not scales.arrays or not node.has_only_fields("codes", scale_key):
        return node

    def combine_leaf(path: Path, codes: Any) -> Any:
        if path not in scales.arrays:
            raise_mismatch(f"{scales.name} has no array for {trees.format_path(path)}.")
        return combine(codes, scales.arrays[path])

    return dataclasses.replace(node["codes"].map_arrays(combine_leaf), path=node.path)
