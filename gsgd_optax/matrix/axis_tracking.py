"""Following the axes of one parameter through the operations of a dataflow graph."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gsgd_optax.matrix.dataflow import PRODUCTS, Operation, Value
from gsgd_optax.matrix.param_role import Shape

LINEAR = set(
    "add add_any sub mul div neg copy convert_element_type name sharding_constraint "  # noqa: SIM905
    "reshard layout_constraint stage pvary reduce_precision".split()
)
ELEMENTWISE = LINEAR | set(
    "abs sign max min clamp select_n round floor ceil exp exp2 expm1 log log1p logistic tanh sin "  # noqa: SIM905
    "cos erf erfc sqrt rsqrt square pow integer_pow real imag conj complex".split()
)
_RESIZING = {"slice", "dynamic_slice", "split", "pad", "rev", "concatenate", "all_gather"}
_REORDERING = {"reshape", "squeeze", "transpose", "broadcast_in_dim", "tile", "stack", "unstack"}
VIEWS = ELEMENTWISE | _RESIZING | _REORDERING
BROADCAST = -1  # The `leaf_axis` of a factor along which the parameter is repeated.


class Factor(NamedTuple):
    """One factor of the length of an array's axis. A reshape divides and regroups factors.

    `span` is the number of consecutive indices of `leaf_axis` that its outermost factor covers.
    It is 0 for an inner factor, and None after the axis is resized.
    """

    leaf_axis: int | None
    size: int
    span: int | None = None


Layout = list[list[Factor]]  # For each axis of an array, its factors from outermost to innermost.


def get_leaf_axes(layout: Layout, axes: Sequence[int]) -> tuple[int, ...]:
    """The parameter's axes that make up `axes` of an array."""
    found = {factor.leaf_axis for axis in axes for factor in layout[axis]}
    return tuple(sorted(axis for axis in found if axis is not None and axis != BROADCAST))


def reshape_layout(layout: Layout, shape: Shape) -> Layout | None:
    """None if an axis of `shape` would end inside a factor that it does not divide."""
    pending, result = [factor for factors in layout for factor in factors][::-1], []
    for length in shape:
        factors: list[Factor] = []
        while pending and (length > 1 or (not factors and pending[-1].size == 1)):
            factor = pending.pop()
            if factor.size > length > 0 and factor.size % length == 0:
                pending.append(Factor(factor.leaf_axis, factor.size // length, factor.span and 0))
                factor = factor._replace(size=length)
            if length % factor.size:
                return None
            factors.append(factor)
            length //= factor.size
        result.append(factors)
    return result


def _move_axes(layout: Layout, targets: dict[int, int], shape: Shape, fill: int | None) -> Layout:
    """Move each axis to its target in `shape`. New axes get `fill` as their `leaf_axis`."""
    result = [[Factor(fill, length)] if length > 1 else [] for length in shape]
    for source, target in targets.items():
        factors, length = layout[source], shape[target]
        old_length = math.prod(factor.size for factor in factors)
        if old_length == length:
            result[target] = factors
        elif factors and length > 1 and (old_length > 1 or fill is None):
            sizes = [1] * (len(factors) - 1) + [length]
            result[target] = [Factor(x.leaf_axis, n) for x, n in zip(factors, sizes, strict=True)]
    return result


def get_product_axes(operation: Operation, value: Value) -> tuple[Sequence[int], dict[int, int]]:
    """The axes of an operand that a product sums over, and the output axis of each free one."""
    params, side = operation.params, operation.inputs.index(value)
    if operation.name == "conv_general_dilated":
        _, kernel_axes, output_axes = params["dimension_numbers"]
        return (kernel_axes[1:], {kernel_axes[0]: output_axes[1]}) if side else ((), {})
    ragged = params.get("ragged_dot_dimension_numbers")
    summed, batch = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
    groups = ragged.rhs_group_dimensions if ragged and side else ()
    free = [a for a in range(len(value.shape)) if a not in (*summed[side], *batch[side], *groups)]
    start = len(operation.outputs[0].shape) - len(free) if side else len(batch[0])
    return summed[side], {axis: start + index for index, axis in enumerate(free)}


def map_layout(operation: Operation, value: Value, layout: Layout, shape: Shape) -> Layout | None:
    """The layout of an output with `shape`, for a product, a `gather` or one of `VIEWS`."""
    name, params = operation.name, operation.params
    if name in ELEMENTWISE and shape == value.shape:
        return layout
    sources: Sequence[int] = range(len(layout))
    targets: Sequence[int] = range(len(shape))
    if name in ("reshape", "squeeze"):
        order = (name == "reshape" and params["dimensions"]) or sources
        return reshape_layout([layout[axis] for axis in order], shape)
    if name == "tile":
        return [
            [Factor(BROADCAST, n)] * (n > 1) + x
            for n, x in zip(params["reps"], layout, strict=True)
        ]
    if name in PRODUCTS:
        free_axes = get_product_axes(operation, value)[1]
        sources, targets = list(free_axes), list(free_axes.values())
    elif name == "transpose":
        sources = params["permutation"]
    elif name == "broadcast_in_dim":
        targets = params["broadcast_dimensions"]
    elif name == "unstack":
        sources = [axis for axis in sources if axis != params["axis"]]
    elif name == "stack":
        targets = [axis for axis in targets if axis != params["axis"]]
    elif name == "gather":
        numbers = params["dimension_numbers"]
        removed = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        sources, targets = [axis for axis in sources if axis not in removed], numbers.offset_dims
    fill = BROADCAST if name in ELEMENTWISE or name == "broadcast_in_dim" else None
    return _move_axes(layout, dict(zip(sources, targets, strict=False)), shape, fill)


def find_uses(
    value: Value, layout: Layout, is_followed: Callable[[Operation, Value], bool]
) -> Iterator[tuple[Operation, Value, Layout]]:
    """The operations that consume `value`, directly or through views that `is_followed` accepts."""
    pending, visited = [(value, layout)], {value}
    while pending:
        value, layout = pending.pop()
        for operation in value.consumers:
            if operation.name not in VIEWS or not is_followed(operation, value):
                yield operation, value, layout
                continue
            for output in operation.outputs:
                new_layout = map_layout(operation, value, layout, output.shape)
                if new_layout is None:
                    yield operation, value, layout
                elif output not in visited:
                    visited.add(output)
                    pending.append((output, new_layout))
