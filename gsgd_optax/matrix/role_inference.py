"""Inferring each parameter's role and axes from its path, shape, siblings and metadata."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.matrix.param_role import ParamRole, Shape

_VECTOR = re.compile(r"(.*_)?(bias|scale|gain|gamma|beta|offset)(_.*)?|a_log")
_NORM = re.compile(r".*norm(_?\d+)?|ln(_?\w)?")
_POSITION = re.compile(r"wpe|pos(itions?|itional)?(_.*|emb.*)?|relative_attention_bias")
_EMBEDDING = re.compile(rf".*embed.*|(.*_)?emb|wte|cls|.*_token|{_POSITION.pattern}")
_HEAD = re.compile(r"(.*_)?head|unembed.*|logits(_dense)?|classifier|readout")
_OUTPUT_FIRST = re.compile(r"(.*_)?weight(_.*)?")
_ATTENTION_INPUT = re.compile(r"query|key|value|w?[qkv](_?proj)?")
_FUSED_ATTENTION_INPUT = re.compile(r"query_key_value|w?qkv(_?proj)?")
_CONCATENATED_QKV = re.compile(r"(to_|w)?qkv(_?proj)?|c_attn|in_proj_weight")
_ATTENTION_OUTPUT = re.compile(r"out(put)?|w?o|o(ut)?_?proj")
_DEPTHWISE = re.compile(r".*depthwise.*|(.*_)?dw(_?conv.*|_.*)?")
# These two search a whole path. A `layers` that an index follows is a list, not a stack.
_EXPERTS = re.compile(r"expert|moe[^/]*(/[^/]*)?$")
_STACK = re.compile(r"scan|vmap|stack|ensemble|(layers|blocks)(?![/_]?\d)")
_LAYER_AXIS = re.compile(r"layers?|blocks")
_WIDTH_AXIS = re.compile(r"embed(ding)?(_.*)?|d_model")


class _Leaf(NamedTuple):
    path: Path  # In lower case, and split at the dots and slashes of PyTorch's and Haiku's keys.
    shape: Shape
    owner_type: str  # The lower-case class name of the node that holds it.
    axis_names: tuple[str, ...]  # From Flax's or Penzai's metadata, and empty where it has none.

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
    leaves = _read_leaves(params)
    shapes = {leaf.path: leaf.shape for leaf in leaves}
    vectors = {leaf for leaf in leaves if _is_vector_by_name(leaf, shapes)}
    stack_axes, roles = _find_stack_axes(leaves, vectors), []
    is_flax = any(leaf.name == "kernel" for leaf in leaves)
    for leaf in leaves:
        modules = (leaf.path[:depth] for depth in range(len(leaf.path)))
        stack_axis = next((stack_axes[module] for module in modules if module in stack_axes), None)
        names = leaf.axis_names
        axes = [a for a, x in enumerate(names) if a != stack_axis and not _LAYER_AXIS.fullmatch(x)]
        if len(axes) < 2 or 0 in leaf.shape or leaf in vectors:
            roles.append(ParamRole("vector", source="inferred"))
            continue
        bias_shape = shapes.get((*leaf.path[:-1], "bias"), ())
        bias_shape = tuple(length for axis, length in enumerate(bias_shape) if axis != stack_axis)
        layer = leaf._replace(
            shape=tuple(leaf.shape[a] for a in axes), axis_names=tuple(names[a] for a in axes)
        )
        is_output_first = _is_output_first(layer, bias_shape, shapes, is_flax)
        kind, *axis_lists = _infer_layer(layer, bias_shape, is_output_first)
        fan_in, fan_out = (tuple(axes[axis] for axis in x) for x in axis_lists)
        roles.append(_split_qkv(leaf, ParamRole(kind, fan_in, fan_out, source="inferred")))
    _mark_untied_head(leaves, roles)
    return roles


def _read_leaves(params: Tree) -> list[_Leaf]:
    def is_box(node: Any) -> bool:
        return any(hasattr(type(node), x) for x in ("unbox", "from_metadata", "unfreeze_as_copy"))

    boxes = [x for x in jax.tree.leaves(params, is_leaf=is_box) for _ in jax.tree.leaves(x)]
    leaves, owner_types = [], _get_owner_types(jax.tree.structure(params), "")
    entries = zip(jax.tree.leaves_with_path(params), owner_types, boxes, strict=True)
    for (keys, x), owner_type, box in entries:
        path, names = "/".join(trees.get_path(keys)), getattr(box, "names", None)  # Linen's.
        if owner_type == "namedarray" and hasattr(box, "label"):  # Penzai's.
            path, names = str(box.label), getattr(box.value, "named_axes", None)
        elif hasattr(type(box), "from_metadata"):  # NNX's.
            names = box.get_metadata("out_sharding", None)
        shape = get_trained_shape(x)
        is_named = isinstance(names, tuple | dict) and len(names) == len(shape)
        names = tuple(map(str, names or ())) if is_named else ("",) * len(shape)
        leaves.append(_Leaf(tuple(re.findall(r"[^./~]+", path.lower())), shape, owner_type, names))
    return leaves


def _get_owner_types(structure: Any, owner_type: str) -> list[str]:
    if structure.node_data() is None:
        return [owner_type]
    own_type = structure.node_data()[0].__name__.lower()
    return [name for child in structure.children() for name in _get_owner_types(child, own_type)]


def _is_vector_by_name(leaf: _Leaf, shapes: dict[Path, Shape]) -> bool:
    weight_shape = shapes.get((*leaf.path[:-1], "w" + leaf.name[1:]), ())
    is_bias = leaf.name.startswith("b") and len(weight_shape) > len(leaf.shape)  # b1 beside w1.
    is_in_norm = leaf.name != "kernel" and any(map(_NORM.fullmatch, (leaf.module, leaf.owner_type)))
    return is_bias or is_in_norm or bool(_VECTOR.fullmatch(leaf.name))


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
        # An Equinox convolution's bias has the shape (channels, 1).
        stacked_vectors = [
            x for x in members if len(x.shape) == 2 and x.shape[1] > 1 and x in vectors
        ]
        has_stacked_matrix = any(leaf not in vectors and len(leaf.shape) > 2 for leaf in members)
        if stacked_vectors and has_stacked_matrix and all(len(x.shape) > 1 for x in members):
            candidates = (0, 1) if any(leaf.name != "bias" for leaf in stacked_vectors) else (0,)
            shared = [axis for axis in candidates if len({x.shape[axis] for x in members}) == 1]
            if shared:
                stack_axes[path] = min(shared, key=members[0].shape.__getitem__)
    return stack_axes


def _is_output_first(
    leaf: _Leaf, bias_shape: Shape, shapes: dict[Path, Shape], is_flax: bool
) -> bool:
    """Whether fan-out comes before fan-in, as in Equinox and PyTorch."""
    shape, is_kernel = leaf.shape, leaf.name in ("weight", "kernel")
    if is_kernel and len(shape) == 2 and bias_shape in (shape[:1], shape[1:]):
        if shape[0] != shape[1]:
            return bias_shape == shape[:1]
        qkv = shapes.get((*leaf.path[:-2], "c_attn", "weight"), (0,))
        if qkv[-1] == 3 * qkv[0] > 0:  # A square kernel has the layout of the fused one beside it.
            return False
    if leaf.module == "experts" and leaf.name.endswith("_proj") and not is_flax:
        gate_up = shapes.get((*leaf.path[:-1], "gate_up_proj"), ())
        down = shapes.get((*leaf.path[:-1], "down_proj"), ())
        return not (gate_up and down[1:] and gate_up[-1] == 2 * down[-2])
    return bool(_OUTPUT_FIRST.fullmatch(leaf.name))


def _infer_layer(leaf: _Leaf, bias_shape: Shape, is_output_first: bool) -> tuple[str, range, range]:
    """The kind, the fan-in axes and the fan-out axes of one layer's weight."""
    shape, ndim = leaf.shape, len(leaf.shape)
    is_head = leaf.matches_pattern(_HEAD) or leaf.axis_names[-1].startswith("vocab")
    is_layer = leaf.name == "kernel" or leaf.owner_type.startswith(("linear", "conv"))
    is_table = leaf.owner_type == "embedding" or leaf.matches_pattern(_EMBEDDING)
    is_shared_table = leaf.path[-2:] == ("shared", "weight") and not bias_shape
    is_table = is_table or is_shared_table or leaf.axis_names[0].startswith("vocab")
    if is_table and not is_head and not is_layer:
        return "embedding", range(ndim - 2, ndim - 1), range(ndim - 1, ndim)
    channel_count, input_count, *window = shape if is_output_first else shape[::-1]
    # A first layer on one channel has fewer outputs, and a one-head key kernel a longer first axis.
    has_depthwise_shape = channel_count >= 128 and max(window, default=0) < 32
    if window and input_count == 1 and (has_depthwise_shape or leaf.matches_pattern(_DEPTHWISE)):
        return "vector", range(0), range(0)
    kind = "head" if is_head else "matrix"
    if is_output_first:
        is_stack = leaf.owner_type == "linear" or _EXPERTS.search("/".join(leaf.path))
        is_conv = "conv" in leaf.owner_type + leaf.module or (ndim > 3 and not is_stack)
        output_axis = 0 if is_conv else ndim - 2
        return kind, range(output_axis + 1, ndim), range(output_axis, output_axis + 1)
    first_input_axis, first_output_axis = _find_axis_boundaries(leaf, bias_shape)
    return kind, range(first_input_axis, first_output_axis), range(first_output_axis, ndim)


def _find_axis_boundaries(leaf: _Leaf, bias_shape: Shape) -> tuple[int, int]:
    """Where fan-in and fan-out start, in Flax's layout of (*batch, *fan-in, *fan-out)."""
    shape, ndim = leaf.shape, len(leaf.shape)
    if ndim == 2:
        return 0, 1
    is_width_axis = [bool(_WIDTH_AXIS.fullmatch(name)) for name in leaf.axis_names]
    if (is_width_axis[0] or is_width_axis[-1]) and not leaf.axis_names[0].startswith("exp"):
        return 0, (1 if is_width_axis[0] else ndim - 1)
    if bias_shape == (*shape[:-2], shape[-1]):  # Each matrix of a stack has its own bias.
        return ndim - 2, ndim - 1
    if leaf.name == "kernel" and len(bias_shape) < ndim and shape[-len(bias_shape) :] == bias_shape:
        return 0, ndim - len(bias_shape)
    if leaf.matches_pattern(_FUSED_ATTENTION_INPUT) and shape[0] >= shape[1]:
        return 0, 1
    if leaf.matches_pattern(_ATTENTION_INPUT) and shape[-3] >= shape[-2]:
        return ndim - 3, ndim - 2
    is_attention = "att" in "/".join(leaf.path) and shape[-2] < shape[-1]
    merges_heads = is_attention or shape[-3] * shape[-2] == shape[-1]
    if leaf.matches_pattern(_ATTENTION_OUTPUT) and merges_heads:
        return ndim - 3, ndim - 1
    return (0 if _is_convolution(leaf) else ndim - 2), ndim - 1


def _is_convolution(leaf: _Leaf) -> bool:
    """Whether the axes before the last two are a window, and not a stack of matrices."""
    window, path = leaf.shape[:-2], "/".join(leaf.path)
    if "conv" in leaf.module + leaf.name or _EXPERTS.search(path):
        return "conv" in leaf.module + leaf.name
    is_odd = all(length % 2 and length <= 11 for length in window)
    if window[1:2] == window[:1]:
        return is_odd or leaf.name in ("kernel", "w")
    return leaf.name == "kernel" and (is_odd or leaf.module.isdigit()) and not _STACK.search(path)


def _split_qkv(leaf: _Leaf, role: ParamRole) -> ParamRole:
    """Split a fused QKV kernel, whose queries are as wide as its input, into its three parts."""
    if role.kind != "matrix" or not leaf.matches_pattern(_CONCATENATED_QKV):
        return role
    axis, (_, fan_in, fan_out) = role.fan_out_axes[0], role.get_matrix_shape(leaf.shape)
    length = leaf.shape[axis]
    query_size, remainder = divmod(length * fan_in, fan_out)
    key_size = (length - query_size) // 2
    sizes = (1, 1, 1) if length == 3 else (query_size, key_size, key_size)
    is_grouped = key_size > 0 and not remainder and query_size % key_size == 0
    is_valid = sum(sizes) == length and (length == 3 or is_grouped)
    return replace(role, split_axis=axis, split_sizes=sizes) if is_valid else role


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
