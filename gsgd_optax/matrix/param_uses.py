"""The role that one use of a parameter implies."""

import math
from collections.abc import Iterator

from gsgd_optax.matrix.axis_tracking import (
    BROADCAST,
    ELEMENTWISE,
    Layout,
    find_uses,
    get_leaf_axes,
    get_product_axes,
    map_layout,
    reshape_layout,
)
from gsgd_optax.matrix.dataflow import PRODUCTS, Operation, Value, find_source, is_low_rank_product
from gsgd_optax.matrix.fused_kernels import add_split, find_split
from gsgd_optax.matrix.param_role import ParamRole, Shape

VECTOR = ParamRole("vector", source="traced")
_VECTOR_USES = ELEMENTWISE | {"concatenate", "reduce_sum", "reduce_max", "lt", "le", "gt", "ge"}


def is_layer(operation: Operation) -> bool:
    """Whether a product has a matrix operand that is a weight, a frozen one or an indexed one."""
    return operation.name in PRODUCTS and any(
        all(get_product_axes(operation, x))
        and (x.origin != "activation" or find_source(x).name == "gather")
        for x in operation.inputs[:2]
    )


def classify_uses(
    source: Value, source_layout: Layout, shape: Shape, rank_axes: tuple[int, ...] = ()
) -> Iterator[tuple[Operation, ParamRole | None]]:
    """Each use of a leaf with `shape`, and its role, or None if the operation is not understood.

    `rank_axes` are the leaf's axes that a low-rank product has already summed over.
    """
    for operation, value, layout in find_uses(source, source_layout, _is_weight_view):
        rows = get_leaf_axes(layout, _get_row_axes(operation, value))
        if not rows and operation.name not in PRODUCTS:
            yield operation, VECTOR if operation.name in _VECTOR_USES else None
            continue
        output, uses = operation.outputs[0], []
        output_layout = map_layout(operation, value, layout, output.shape) or []
        if rows or is_low_rank_product(operation):  # The result may itself be a layer's matrix.
            summed = () if rows else get_leaf_axes(layout, get_product_axes(operation, value)[0])
            uses = list(classify_uses(output, output_layout, shape, rank_axes + summed))
        if products := [(x, role) for x, role in uses if role and role.kind == "matrix"]:
            yield from products
        elif rows:
            columns = get_leaf_axes(output_layout, range(len(output_layout)))
            embedding = ParamRole("embedding", rows, columns, source="traced")
            yield operation, embedding if columns else VECTOR
        else:
            role = _classify_product(operation, value, layout, output_layout, shape, rank_axes)
            yield operation, role


def _is_weight_view(operation: Operation, value: Value) -> bool:
    """Whether a view of `value` neither looks up its rows nor combines it with an activation."""
    others = (x for x in operation.inputs if x is not value and x.size > 1)
    return not _get_row_axes(operation, value) and all(x.origin != "activation" for x in others)


def _get_row_axes(operation: Operation, value: Value) -> list[int]:
    """The axes of `value` of which a lookup takes one index."""
    if operation.name not in ("gather", "dynamic_slice"):
        return []
    numbers, sizes = operation.params.get("dimension_numbers"), operation.params["slice_sizes"]
    indexed_axes = numbers.start_index_map if numbers else range(len(sizes))
    return [axis for axis in indexed_axes if sizes[axis] == 1 < value.shape[axis]]


def _classify_product(
    operation: Operation,
    value: Value,
    layout: Layout,
    output_layout: Layout,
    shape: Shape,
    rank_axes: tuple[int, ...],
) -> ParamRole | None:
    summed, free = get_product_axes(operation, value)
    other, output = operation.inputs[operation.inputs[0] is value], operation.outputs[0]
    group_count = operation.params.get("feature_group_count", 1)
    for axis in free if group_count > 1 else ():  # Keep only one group's output channels.
        groups = reshape_layout([layout[axis]], (group_count, value.shape[axis] // group_count))
        layout = [*layout[:axis], groups[1] if groups else layout[axis], *layout[axis + 1 :]]
    fan_in, fan_out = (get_leaf_axes(layout, x) or rank_axes for x in (summed, list(free)))
    factors = [factor for axis in (*summed, *free) for factor in layout[axis]]
    is_repeated = any(factor.leaf_axis == BROADCAST for factor in factors)
    is_layer_input = other.origin == "weight" != value.origin and len(other.shape) > 1
    if is_repeated or is_layer_input or not fan_in or not fan_out:
        return VECTOR
    if set(fan_in) & set(fan_out):
        return None
    if len(fan_out) > 1:
        expert_axes = _find_expert_axes(output, output_layout)
        fan_out = tuple(axis for axis in fan_out if axis not in expert_axes) or fan_out
    source = find_source(other)
    is_one_hot = source.name == "eq" and all(x.shape for x in source.inputs)
    role = ParamRole("embedding" if is_one_hot else "matrix", fan_in, fan_out, source="traced")
    for axis in fan_in + fan_out:  # An axis without its outermost factor is divided into groups.
        if {factor.span for factor in factors if factor.leaf_axis == axis} == {0}:
            if group_count > 1 and value.shape[summed[0]] == 1:  # A depthwise convolution.
                return VECTOR
            size = math.prod(factor.size for factor in factors if factor.leaf_axis == axis)
            return add_split(role, {axis: [size] * (shape[axis] // size)})
    return role if is_one_hot else add_split(role, find_split(output, output_layout))


def _find_expert_axes(output: Value, output_layout: Layout) -> set[int]:
    """The leaf axes in a layer's output along which the next layer has separate matrices."""
    found: set[int] = set()
    for operation, value, layout in find_uses(output, output_layout, lambda *_: True):
        if operation.name == "dot_general" and is_layer(operation):
            batch_axes = operation.params["dimension_numbers"][1][operation.inputs.index(value)]
            found.update(get_leaf_axes(layout, batch_axes))
    return found
