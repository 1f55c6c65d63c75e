"""Inferring each parameter's role and axes from its path, its shape and its siblings."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.matrix.param_role import ParamRole, Shape

_VECTOR = re.compile(r"(.*_)?(bias|scale|gain|gamma|beta|offset)(_.*)?")
_NORM = re.compile(r".*norm(_?\d+)?|ln(_?\w)?")
_POSITION = re.compile(r"wpe|pos(itions?|itional)?(_.*|emb.*)?")
_EMBEDDING = re.compile(rf".*embed.*|(.*_)?emb|wte|cls|.*_token|{_POSITION.pattern}")
_HEAD = re.compile(r"(.*_)?head|unembed.*|logits(_dense)?|classifier|readout")
_OUTPUT_FIRST = re.compile(r"(.*_)?weight(_.*)?")
_ATTENTION_INPUT = re.compile(r"query|key|value|w?[qkv](_?proj)?")
_FUSED_ATTENTION_INPUT = re.compile(r"query_key_value|w?qkv(_?proj)?")
_ATTENTION_OUTPUT = re.compile(r"out(put)?|w?o|o(ut)?_?proj")


class _Leaf(NamedTuple):
    path: Path  # In lower case, and split at the dots and slashes of PyTorch's and Haiku's keys.
    shape: Shape
    owner_type: str  # The lower-case class name of the node that holds it.

    @property
    def name(self) -> str:
        return self.path[-1] if self.path else ""

    @property
    def module(self) -> str:
        return self.path[-2] if len(self.path) > 1 else ""

    def matches_pattern(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, (self.name, self.module)))


def get_trained_shape(leaf: Any) -> Shape:
    """The shape of a real or complex leaf, and () for any other."""
    return getattr(leaf, "shape", ()) if trees.is_float(leaf) else ()


def infer_leaf_roles(params: Tree) -> list[ParamRole]:
    """The role of each leaf of `params`, in order."""
    leaves, owner_types = [], _get_owner_types(jax.tree.structure(params), "")
    for (keys, x), owner_type in zip(jax.tree.leaves_with_path(params), owner_types, strict=True):
        path = tuple(re.findall(r"[^./~]+", "/".join(trees.get_path(keys)).lower()))
        leaves.append(_Leaf(path, get_trained_shape(x), owner_type))
    shapes = {leaf.path: leaf.shape for leaf in leaves}
    vectors = {leaf for leaf in leaves if _is_vector_by_name(leaf, shapes)}
    stack_axes, roles = _find_stack_axes(leaves, vectors), []
    for leaf in leaves:
        modules = (leaf.path[:depth] for depth in range(len(leaf.path)))
        stack_axis = next((stack_axes[module] for module in modules if module in stack_axes), None)
        axes = [axis for axis in range(len(leaf.shape)) if axis != stack_axis]
        if len(axes) < 2 or 0 in leaf.shape or leaf in vectors:
            roles.append(ParamRole("vector"))
            continue
        bias_shape = shapes.get((*leaf.path[:-1], "bias"), ())
        kind, *axis_lists = _infer_layer(
            leaf._replace(shape=tuple(leaf.shape[axis] for axis in axes)),
            tuple(length for axis, length in enumerate(bias_shape) if axis != stack_axis),
        )
        roles.append(ParamRole(kind, *(tuple(axes[axis] for axis in x) for x in axis_lists)))
    _mark_untied_head(leaves, roles)
    return [replace(role, source="inferred") for role in roles]


def _get_owner_types(structure: Any, owner_type: str) -> list[str]:
    if structure.node_data() is None:
        return [owner_type]
    own_type = structure.node_data()[0].__name__.lower()
    return [name for child in structure.children() for name in _get_owner_types(child, own_type)]


def _is_vector_by_name(leaf: _Leaf, shapes: dict[Path, Shape]) -> bool:
    is_haiku_bias = leaf.name == "b" and len(shapes.get((*leaf.path[:-1], "w"), ())) > len(
        leaf.shape
    )
    is_in_norm = leaf.name != "kernel" and any(map(_NORM.fullmatch, (leaf.module, leaf.owner_type)))
    return is_haiku_bias or is_in_norm or bool(_VECTOR.fullmatch(leaf.name))


def _find_stack_axes(leaves: list[_Leaf], vectors: set[_Leaf]) -> dict[Path, int]:
    """The layer axis of each module stacked by `scan`: one that all its leaves share.

    The evidence is a vector with two axes. For axis 1, which MaxText uses, it must not be a bias,
    since attention's has the shape (heads, head size).
    """
    modules = defaultdict(list)
    for leaf in leaves:
        for depth in range(len(leaf.path) if leaf.shape else 0):
            modules[leaf.path[:depth]].append(leaf)
    stack_axes = {}
    for path, members in modules.items():
        stacked_vectors = [leaf for leaf in members if leaf in vectors and len(leaf.shape) == 2]
        has_stacked_matrix = any(leaf not in vectors and len(leaf.shape) > 2 for leaf in members)
        if stacked_vectors and has_stacked_matrix and all(len(x.shape) > 1 for x in members):
            candidates = (0, 1) if any(leaf.name != "bias" for leaf in stacked_vectors) else (0,)
            shared = [axis for axis in candidates if len({x.shape[axis] for x in members}) == 1]
            if shared:
                stack_axes[path] = min(shared, key=members[0].shape.__getitem__)
    return stack_axes


def _infer_layer(leaf: _Leaf, bias_shape: Shape) -> tuple[str, range, range]:
    """The kind, the fan-in axes and the fan-out axes of one layer's weight."""
    ndim, kind = len(leaf.shape), "head" if leaf.matches_pattern(_HEAD) else "matrix"
    is_layer = leaf.name == "kernel" or leaf.owner_type.startswith(("linear", "conv"))
    is_table = leaf.owner_type == "embedding" or leaf.matches_pattern(_EMBEDDING)
    if kind == "matrix" and is_table and not is_layer:
        return "embedding", range(ndim - 2, ndim - 1), range(ndim - 1, ndim)
    is_transposed_kernel = ndim == 2 and leaf.shape[:1] == bias_shape != leaf.shape[1:]
    if _OUTPUT_FIRST.fullmatch(leaf.name) or (leaf.name == "kernel" and is_transposed_kernel):
        output_axis = 0 if "conv" in leaf.owner_type + leaf.module or ndim > 3 else ndim - 2
        return kind, range(output_axis + 1, ndim), range(output_axis, output_axis + 1)
    first_input_axis, first_output_axis = _split_axes(leaf, bias_shape)
    return kind, range(first_input_axis, first_output_axis), range(first_output_axis, ndim)


def _split_axes(leaf: _Leaf, bias_shape: Shape) -> tuple[int, int]:
    """Where fan-in and fan-out start, in Flax's layout of (*batch, *fan-in, *fan-out)."""
    shape, ndim = leaf.shape, len(leaf.shape)
    if ndim == 2:
        return 0, 1
    if leaf.name == "kernel" and len(bias_shape) < ndim and shape[-len(bias_shape) :] == bias_shape:
        return 0, ndim - len(bias_shape)
    if leaf.matches_pattern(_FUSED_ATTENTION_INPUT) and shape[0] >= shape[1]:
        return 0, 1
    if leaf.matches_pattern(_ATTENTION_INPUT) and shape[-3] >= shape[-2]:
        return ndim - 3, ndim - 2
    is_attention = "att" in "/".join(leaf.path) and shape[-2] < shape[-1]
    if leaf.matches_pattern(_ATTENTION_OUTPUT) and (
        is_attention or shape[-3] * shape[-2] == shape[-1]
    ):
        return ndim - 3, ndim - 1
    is_conv = "conv" in leaf.module + leaf.name or (ndim > 3 and shape[0] == shape[1])
    return (0 if is_conv else ndim - 2), ndim - 1


def _mark_untied_head(leaves: list[_Leaf], roles: list[ParamRole]) -> None:
    """Mark the matrix that maps an embedding's width to its rows, unless it is part of an MLP."""
    if any(role.kind == "head" for role in roles):
        return
    matrices, tables = defaultdict(list), []
    for index, (leaf, role) in enumerate(zip(leaves, roles, strict=True)):
        shape = role.get_matrix_shape(leaf.shape)
        if role.kind == "matrix":
            matrices[shape].append(index)
        elif role.kind == "embedding" and not leaf.matches_pattern(_POSITION):
            tables.append((shape[1], shape[2], leaf.path[:-2]))

    def get_sort_key(index: int) -> tuple[Any, ...]:
        path = leaves[index].path
        return -len(path), [int(digits) for digits in re.findall(r"\d+", "/".join(path))]

    for row_count, width, table_parent in sorted(tables, reverse=True):
        inverse_parents = [leaves[index].path[:-2] for index in matrices[1, row_count, width]]
        mlp_parents = set(inverse_parents) - {table_parent}
        candidates = [
            i for i in matrices[1, width, row_count] if leaves[i].path[:-2] not in mlp_parents
        ]
        if len(candidates) > inverse_parents.count(table_parent):
            index = max(candidates, key=get_sort_key)
            roles[index] = replace(roles[index], kind="head")
            return
