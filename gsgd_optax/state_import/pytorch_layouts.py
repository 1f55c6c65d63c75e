"""Inferring the order of axes that gives a PyTorch parameter the shape of its leaf."""

import itertools
from collections import defaultdict
from typing import Any

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Path
from gsgd_optax.matrix.param_role import Shape
from gsgd_optax.state_import.pytorch_params import Match, TorchParam, squeeze_shape
from gsgd_optax.state_import.source_tree import raise_mismatch


def infer_layouts(matches: dict[Path, Match], shapes: dict[Path, Shape]) -> dict[Path, Match]:
    """`matches`, with a `convert_layout` for each leaf that `param_map` gave none."""
    params = {path: x.param for path, x in matches.items() if x.convert_layout is None}
    valid_orders = {path: _list_orders(param.shape, shapes[path]) for path, param in params.items()}
    observed_orders = defaultdict(set)  # By a leaf's name and rank, from the unambiguous shapes.
    for path, orders in valid_orders.items():
        if len(orders) == 1 and 1 not in shapes[path] + params[path].shape:
            observed_orders[_get_leaf_name(path), len(shapes[path])].add(orders[0])

    def infer_layout(path: Path, param: TorchParam) -> Any:
        name, shape = _get_leaf_name(path), shapes[path]
        orders = [x for x in valid_orders[path] if x in observed_orders[name, len(shape)]]
        orders = orders or _list_conventional_orders(param, name, shape) or valid_orders[path]
        if len(orders) != 1:
            leaf = trees.format_path(path)
            raise_mismatch(
                f"{len(orders)} orders of the axes of {param.location}, of shape {param.shape}, "
                f"give the shape {shape} of {leaf}. Pass its layout as a function: "
                f"param_map={{{leaf!r}: ({param.name or param.index!r}, lambda x: ...)}}."
            )
        return lambda x: x.transpose(orders[0]).reshape(shape)

    return matches | {path: Match(x, infer_layout(path, x)) for path, x in params.items()}


def _get_leaf_name(path: Path) -> str:
    return ".".join(path).split(".")[-1]


def _list_orders(stored: Shape, shape: Shape) -> list[tuple[int, ...]]:
    """The orders of the axes of `stored` that give `shape`, apart from axes of length 1."""
    unit_axes = tuple(axis for axis, length in enumerate(stored) if length == 1)
    orders = itertools.permutations(axis for axis, length in enumerate(stored) if length != 1)
    return [x + unit_axes for x in orders if _gives_shape(x, stored, shape)]


def _gives_shape(order: tuple[int, ...], stored: Shape, shape: Shape) -> bool:
    return squeeze_shape(stored[axis] for axis in order) == squeeze_shape(shape)


def _list_conventional_orders(param: TorchParam, name: str, shape: Shape) -> list[tuple[int, ...]]:
    """The order of axes that a leaf's name implies, if there is one and it gives `shape`."""
    stored, orders = param.shape, []
    if name in ("weight", "embedding", (param.name or "weight").split(".")[-1]):
        orders = [tuple(range(len(stored)))]
    # With equal channel counts, a transposed convolution would fit too, in another order.
    if name == "kernel" and (len(stored) == 2 or (len(stored) > 2 and stored[0] != stored[1])):
        orders = [(*range(2, len(stored)), 1, 0)]
    return [x for x in orders if _gives_shape(x, stored, shape)]
