"""Finding the parts of a fused kernel, from how it or its product is sliced."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from gsgd_optax.matrix.axis_tracking import LINEAR, VIEWS, Layout, find_uses, map_layout
from gsgd_optax.matrix.dataflow import Operation, Value
from gsgd_optax.matrix.param_role import ParamRole

Part = tuple[int, int, int, Value]  # The axis, the start index, the stop index and the result.


def add_split(role: ParamRole, split: dict[int, list[int]]) -> ParamRole:
    """`role` with the parts that `split` gives for one of its fan-in or fan-out axes."""
    for axis in split.keys() & {*role.fan_in_axes, *role.fan_out_axes}:
        return replace(role, split_axis=axis, split_sizes=tuple(split[axis]))
    return role


def find_split(
    value: Value, layout: Layout, products: Sequence[Operation] = ()
) -> dict[int, list[int]]:
    """`{leaf axis: part sizes}` if `value` is cut into separately used parts, and otherwise `{}`.

    It follows a chain of views, and `products`, for as long as each value has one consumer.
    """
    while not (layout and (parts := _find_parts(value))):
        if not layout or [len(operation.outputs) for operation in value.consumers] != [1]:
            return {}
        operation = value.consumers[0]
        if operation.name not in VIEWS and operation not in products:
            return {}
        output = operation.outputs[0]
        value, layout = output, map_layout(operation, value, layout, output.shape) or []
    axis, sizes = parts[0][0], []
    outer, *inner = (factor for factor in layout[axis] if factor.size > 1)
    inner_size = math.prod(factor.size for factor in inner)
    is_consecutive = not any(start % inner_size for _, start, _, _ in parts)
    if outer.leaf_axis is None or not outer.span or not is_consecutive:
        return {}
    if all(_is_recombined(part) for *_, part in parts):
        return {}
    for _, start, stop, part in parts:
        length = (stop - start) // inner_size
        span = outer.span * length // outer.size
        part_layout = map_layout(part.producers[0], value, layout, part.shape) or []
        if len(part_layout) == len(layout):  # An `unstack` removes the axis.
            part_layout[axis] = [outer._replace(size=length, span=span), *inner]
        sizes += find_split(part, part_layout, products).get(outer.leaf_axis, [span])
    return {outer.leaf_axis: sizes}


def _find_parts(value: Value) -> list[Part]:
    """The slices of `value` in order, if they are its only uses and partition one of its axes."""
    parts = {}
    for operation in value.consumers:
        params, outputs = operation.params, operation.outputs
        if operation.name in ("split", "unstack"):
            axis = params["axis"]
            bounds = [0, *itertools.accumulate(map(int, params.get("sizes", [1] * len(outputs))))]
        elif operation.name == "slice" and set(params["strides"] or ()) <= {1}:
            axis = min(range(len(value.shape)), key=lambda a: outputs[0].shape[a] - value.shape[a])
            bounds = [params["start_indices"][axis], params["limit_indices"][axis]]
        else:
            return []
        for interval, output in zip(itertools.pairwise(bounds), outputs, strict=True):
            parts[axis, *interval] = output
    if len(parts) < 2:
        return []
    axes, starts, stops = zip(*sorted(parts), strict=True)
    is_partition = len(set(axes)) == 1 and (0, *stops) == (*starts, value.shape[axes[0]])
    return [(*key, parts[key]) for key in sorted(parts)] if is_partition else []


def _is_recombined(part: Value) -> bool:
    """Whether linear operations lead to a concatenation, as they do in a rotary embedding."""
    followed = LINEAR | {"squeeze", "reshape", "broadcast_in_dim"}
    uses = find_uses(part, [[] for _ in part.shape], lambda x, _: x.name in followed)
    return any(operation.name in ("concatenate", "stack", "complex") for operation, *_ in uses)
