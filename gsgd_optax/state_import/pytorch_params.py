"""Matching the parameters of a PyTorch `state_dict()` with the leaves of `params`."""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.state_import.source_tree import flatten_one_level, raise_mismatch

_FLAX_NAMES = dict.fromkeys(("kernel", "embedding", "scale"), "weight")


@dataclasses.dataclass(eq=False)
class TorchParam:
    """One parameter. `state` is empty if it never had a gradient, or needs no buffer."""

    index: int
    name: str | None
    location: str  # For error messages.
    state: dict[str, Any]
    group: Mapping[str, Any]

    @property
    def shape(self) -> tuple[int, ...] | None:
        buffers = (x for key, x in self.state.items() if key not in ("step", "mu_product"))
        return next((tuple(x.shape) for x in buffers), None)


class Match(NamedTuple):
    param: TorchParam
    convert_layout: Callable[[np.ndarray], Any]


def read_params(state_dicts: Sequence[Mapping[str, Any]]) -> list[TorchParam]:
    params: list[TorchParam] = []
    for position, state_dict in enumerate(state_dicts):
        states = {str(key): state for key, state in state_dict["state"].items()}
        prefix = f"source/{position}" if len(state_dicts) > 1 else "source"
        for group in state_dict["param_groups"]:
            # torch.distributed.checkpoint lists names in place of indices.
            default_names = [key if isinstance(key, str) else None for key in group["params"]]
            names = group.get("param_names", default_names)
            for key, name in zip(group["params"], names, strict=True):
                state = {k: x for k, x in states.get(str(key), {}).items() if x is not None}
                params.append(TorchParam(len(params), name, f"{prefix}/state/{key}", state, group))
    return params


def match_params(
    torch_params: list[TorchParam], shapes: dict[Path, Any], params: Tree, param_map: Any
) -> dict[Path, Match]:
    """The parameter of each leaf in `shapes`. A leaf whose parameter has no state is left out."""
    entries = _read_param_map(param_map, params)
    found = {
        path: _find_by_key(torch_params, entries[path][0], path)
        for path in shapes
        if entries[path][0] is not None
    }
    paths = [path for path in shapes if path not in found]
    candidates = [param for param in torch_params if param not in found.values()]
    if all(param.name is not None for param in torch_params):
        found |= _match_by_name(candidates, paths)
    elif not found and _has_source_order(params, torch_params):
        found = {path: torch_params[int(path[0])] for path in paths}
    else:
        found |= _match_by_shape(candidates, {path: shapes[path] for path in paths})
    found = {path: param for path, param in found.items() if param.shape is not None}
    orders = {
        path: _list_orders(x.shape or (), shapes[path])
        for path, x in found.items()
        if not entries[path][1]
    }
    shown_orders = defaultdict(
        set
    )  # By a leaf's name and rank, from the shapes that leave no doubt.
    for path, fitting in orders.items():
        if len(fitting) == 1 and 1 not in shapes[path] + (found[path].shape or ()):
            shown_orders[_get_leaf_name(path), len(shapes[path])].add(fitting[0])

    def infer_layout(path: Path) -> Any:
        shown = shown_orders[_get_leaf_name(path), len(shapes[path])]
        return _infer_layout(found[path], path, shapes[path], orders[path], shown)

    return {path: Match(x, entries[path][1] or infer_layout(path)) for path, x in found.items()}


def _read_param_map(param_map: Any, params: Tree) -> dict[Path, tuple[Any, Any]]:
    """The parameter's key and the layout function of each leaf. Either may be None."""
    paths = {trees.format_path(path): path for path in trees.index_by_path(params)}
    param_map = {} if param_map is None else param_map
    if isinstance(param_map, Mapping):
        for name in param_map.keys() - paths.keys():
            raise ValueError(
                f"param_map has the key {name!r}, which is not a path of params such as "
                f"{next(iter(paths), '')!r}."
            )
    elif not callable(param_map):
        raise TypeError(f"param_map must be a dict or a function of a path, got {param_map!r}")
    entries = {}
    for name, path in paths.items():
        entry = param_map.get(name) if isinstance(param_map, Mapping) else param_map(name)
        entries[path] = entry if isinstance(entry, tuple) else (entry, None)
        if len(entries[path]) != 2 or not (entries[path][1] is None or callable(entries[path][1])):
            raise TypeError(
                f"param_map must give a name, an index, or a pair of that and a function, got "
                f"{entry!r} for {name}."
            )
    return entries


def _find_by_key(torch_params: list[TorchParam], key: Any, path: Path) -> TorchParam:
    found = [param for param in torch_params if key in (param.index, param.name)]
    if len(found) != 1:
        has_names = any(param.name for param in torch_params)
        raise ValueError(
            f"param_map gives {key!r} for {trees.format_path(path)}, which selects {len(found)} of "
            f"the source's {len(torch_params)} parameters."
            + ("" if has_names else " It has no param_names: use indices.")
        )
    return found[0]


def _split_name(name: str) -> tuple[str, ...]:
    return tuple(re.split(r"[._]", name))


def _match_by_name(torch_params: list[TorchParam], paths: list[Path]) -> dict[Path, TorchParam]:
    by_name: dict[Any, list[TorchParam]] = {}
    for param in torch_params:
        by_name.setdefault(_split_name(param.name or ""), []).append(param)
    found: dict[Path, TorchParam] = {}
    for path in paths:
        variants = [path, path[1:]] if path[:1] == ("params",) else [path]
        variants += [(*x[:-1], _FLAX_NAMES.get(x[-1], x[-1])) for x in variants if x]
        matches = next(filter(None, (by_name.get(_split_name(".".join(x))) for x in variants)), [])
        if len(matches) != 1 or matches[0] in found.values():
            names = [param.name for param in torch_params if param not in found.values()]
            raise_mismatch(
                f"{trees.format_path(path)} matches no single one of the param_names "
                f"{names[:8]}. Select its parameter with param_map."
            )
        found[path] = matches[0]
    return found


def _has_source_order(params: Tree, torch_params: list[TorchParam]) -> bool:
    """Whether `params` is a flat sequence that lists the parameters of one group."""
    is_flat = type(params) in (list, tuple) and not any(flatten_one_level(x)[0] for x in params)
    is_one_group = all(param.group is torch_params[0].group for param in torch_params)
    return is_flat and is_one_group and len(params) == len(torch_params)


def _squeeze(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def _match_by_shape(torch_params: list[TorchParam], shapes: Any) -> dict[Path, TorchParam]:
    """Match the shapes that occur once on each side, in any order of their axes."""
    found, stateless_count = {}, sum(param.shape is None for param in torch_params)
    for path, shape in shapes.items():
        lengths = sorted(_squeeze(shape))
        sized = (param for param in torch_params if param.shape is not None)
        matches = [param for param in sized if sorted(_squeeze(param.shape or ())) == lengths]
        rivals = [other for other, x in shapes.items() if sorted(_squeeze(x)) == lengths]
        if len(matches) == len(rivals) == 1:
            found[path] = matches[0]
        elif not matches and stateless_count:
            stateless_count -= 1
        elif not matches:
            raise_mismatch(
                f"it has no parameter of the shape {shape} of {trees.format_path(path)}."
            )
        else:
            raise_mismatch(
                f"the leaves {', '.join(map(trees.format_path, rivals[:8]))} of shape {shape} "
                f"cannot be told apart by shape, for the parameters {[x.index for x in matches]}. "
                "Pass param_map={path: index}, or build the PyTorch optimizer from "
                "model.named_parameters()."
            )
    return found


def _get_leaf_name(path: Path) -> str:
    return ".".join(path).split(".")[-1]


def _list_orders(stored: tuple[int, ...], shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The orders of the axes of `stored` that give `shape`, apart from axes of length 1."""
    unit_axes = tuple(axis for axis, length in enumerate(stored) if length == 1)
    orders = itertools.permutations(axis for axis, length in enumerate(stored) if length != 1)
    return [x + unit_axes for x in orders if tuple(stored[axis] for axis in x) == _squeeze(shape)]


def _infer_layout(
    param: TorchParam, path: Path, shape: tuple[int, ...], fitting: list[Any], shown: set[Any]
) -> Any:
    """The order of axes that like leaves show, that the name implies, or the only one that fits."""
    stored, name = param.shape or (), _get_leaf_name(path)
    same_layout_names = ("weight", "embedding", (param.name or "weight").split(".")[-1])
    orders = [tuple(range(len(stored)))] if name in same_layout_names else []
    # With equal channel counts, a transposed convolution would fit too, in another order.
    if name == "kernel" and (len(stored) == 2 or (len(stored) > 2 and stored[0] != stored[1])):
        orders = [(*range(2, len(stored)), 1, 0)]
    orders = [x for x in orders if _squeeze(tuple(stored[axis] for axis in x)) == _squeeze(shape)]
    orders = [x for x in fitting if x in shown] or orders or fitting
    if len(orders) != 1:
        raise_mismatch(
            f"{len(orders)} orders of the axes of {param.location}, of shape {stored}, give the "
            f"shape {shape} of {trees.format_path(path)}. Pass its layout as a function: param_map="
            f"{{{trees.format_path(path)!r}: ({param.name or param.index!r}, lambda x: ...)}}."
        )
    return lambda x: x.transpose(orders[0]).reshape(shape)
