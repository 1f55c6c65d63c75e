"""Matching the parameters of a PyTorch `state_dict()` with the leaves of `params`."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.matrix.param_role import Shape
from gsgd_optax.state_import.source_tree import raise_mismatch

_FLAX_NAMES = dict.fromkeys(("kernel", "embedding", "scale"), "weight")


@dataclasses.dataclass(eq=False)
class TorchParam:
    """One parameter. `state` is empty if it never had a gradient, or needs no buffer."""

    index: int
    name: str | None
    location: str  # For error messages.
    state: dict[str, Any]
    group: Mapping[str, Any]
    read_names: set[str] = dataclasses.field(default_factory=set)

    @property
    def buffers(self) -> list[Any]:
        return [x for name, x in self.state.items() if name not in ("step", "mu_product")]

    @property
    def shape(self) -> Shape:
        return tuple(self.buffers[0].shape)

    def read_array(self, name: str) -> np.ndarray:
        if name not in self.state:
            raise_mismatch(
                f"{self.location}/{name} is missing. It has {sorted(self.state)}: use the "
                "optimizer of gx.pytorch with the same name and options."
            )
        self.read_names.add(name)
        x = self.state[name]
        if hasattr(x, "detach"):
            x = x.detach().cpu()
            x = x.float() if x.element_size() < 4 else x  # NumPy has no bfloat16.
        return np.asarray(x)


class Match(NamedTuple):
    param: TorchParam
    convert_layout: Any  # From a NumPy array to the leaf's layout. None until it is inferred.


def read_params(state_dicts: Sequence[Any], step_count: int | None) -> list[TorchParam]:
    """The parameters of all groups. `step_count`, if it is given, replaces each stored step."""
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
                if "step" in state and step_count is not None:
                    state["step"] = step_count
                params.append(TorchParam(len(params), name, f"{prefix}/state/{key}", state, group))
    has_step_count = step_count is not None or any("step" in x.state for x in params)
    if not has_step_count and any("initial_lr" in x.group for x in params):
        raise_mismatch(
            "source/param_groups has an initial_lr, so a scheduler was used, but source/state has "
            "no step. Pass step_count=, the number of optimizer steps taken."
        )
    return params


def match_params(
    torch_params: list[TorchParam], shapes: dict[Path, Shape], params: Tree, param_map: Any
) -> dict[Path, Match]:
    """The parameter of each leaf in `shapes`. A leaf whose parameter has no state is left out."""
    keys, layouts = _read_param_map(param_map, params)
    shapes = {path: shape for path, shape in shapes.items() if path in keys}
    found = _match_by_key(torch_params, {x: keys[x] for x in shapes if keys[x] is not None})
    paths, mapped = [path for path in shapes if path not in found], set(found.values())
    candidates = [param for param in torch_params if param not in mapped]
    if all(param.name is not None for param in torch_params):
        found |= _match_by_name(candidates, paths)
    elif not found and _has_source_order(params, torch_params):
        found = {path: torch_params[int(path[0])] for path in paths}
    else:
        found |= _match_by_shape(candidates, {path: shapes[path] for path in paths})
    return {path: Match(param, layouts[path]) for path, param in found.items() if param.buffers}


def _read_param_map(param_map: Any, params: Tree) -> tuple[dict[Path, Any], dict[Path, Any]]:
    """The parameter's key and the layout function of each leaf. Either may be None."""
    paths = {trees.format_path(path): path for path in trees.index_by_path(params)}
    param_map = {} if param_map is None else param_map
    if isinstance(param_map, Mapping):
        for name in param_map.keys() - paths.keys():
            raise ValueError(
                f"param_map has the key {name!r}, which is not a path of params such as "
                f"{next(iter(paths), '')!r}."
            )
        param_map = param_map.get
    elif not callable(param_map):
        raise TypeError(f"param_map must be a dict or a function of a path, got {param_map!r}")
    keys, layouts = {}, {}
    for name, path in paths.items():
        entry = param_map(name)
        pair = entry if isinstance(entry, tuple) else (entry, None)
        has_key = len(pair) == 2 and isinstance(pair[0], str | Integral | None)
        if not has_key or not (pair[1] is None or callable(pair[1])):
            raise TypeError(
                f"param_map must give a name, an index, or a pair of that and a function, got "
                f"{entry!r} for {name}."
            )
        keys[path], layouts[path] = pair
    return keys, layouts


def _group_by(get_key: Callable[[Any], Any], items: Iterable[Any]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups


def _match_by_key(torch_params: list[TorchParam], keys: dict[Path, Any]) -> dict[Path, TorchParam]:
    by_key = _group_by(lambda x: x.name, torch_params) | {x.index: [x] for x in torch_params}
    for path, key in keys.items():
        if len(by_key[key]) != 1:
            has_names = any(param.name for param in torch_params)
            raise ValueError(
                f"param_map gives {key!r} for {trees.format_path(path)}, which selects "
                f"{len(by_key[key])} of the source's {len(torch_params)} parameters."
                + ("" if has_names else " It has no param_names: use indices.")
            )
    return {path: by_key[key][0] for path, key in keys.items()}


def _match_by_name(torch_params: list[TorchParam], paths: list[Path]) -> dict[Path, TorchParam]:
    def split_name(*parts: str) -> Path:
        return tuple(re.split(r"[._]", ".".join(parts)))

    unmatched, found = _group_by(lambda x: split_name(x.name), torch_params), {}
    names = set(unmatched)
    for path in paths:
        variants = [path, path[1:]] if path[:1] == ("params",) else [path]
        variants += [(*x[:-1], _FLAX_NAMES.get(x[-1], x[-1])) for x in variants if x]
        name = next((split_name(*x) for x in variants if split_name(*x) in names), None)
        if len(unmatched.get(name, ())) != 1:
            raise_mismatch(
                f"{trees.format_path(path)} matches no single one of the param_names "
                f"{[x[0].name for x in unmatched.values()][:8]}. Select one with param_map."
            )
        (found[path],) = unmatched.pop(name)
    return found


def _has_source_order(params: Tree, torch_params: list[TorchParam]) -> bool:
    """Whether `params` is a flat sequence that lists the parameters of one group."""
    is_flat = type(params) in (list, tuple) and jax.tree_util.all_leaves(params, trees.is_none)
    is_one_group = all(param.group is torch_params[0].group for param in torch_params)
    return is_flat and is_one_group and len(params) == len(torch_params)


def squeeze_shape(shape: Iterable[int]) -> Shape:
    return tuple(length for length in shape if length != 1)


def _match_by_shape(torch_params: list[TorchParam], shapes: Any) -> dict[Path, TorchParam]:
    """Match the shapes that occur once on each side, in any order of their axes."""
    stateful = [param for param in torch_params if param.buffers]
    by_shape = _group_by(lambda x: squeeze_shape(sorted(x.shape)), stateful)
    found, stateless_count = {}, len(torch_params) - len(stateful)
    for lengths, paths in _group_by(lambda x: squeeze_shape(sorted(shapes[x])), shapes).items():
        matches, shape = by_shape[lengths], shapes[paths[0]]
        names = ", ".join(map(trees.format_path, paths[:8]))
        if len(matches) == len(paths) == 1:
            found[paths[0]] = matches[0]
        elif matches:
            raise_mismatch(
                f"the leaves {names} of shape {shape} cannot be told apart by shape, for the "
                f"parameters {[x.index for x in matches]}. Pass param_map={{path: index}}, or "
                "build the PyTorch optimizer from model.named_parameters()."
            )
        elif (stateless_count := stateless_count - len(paths)) < 0:
            raise_mismatch(f"it has no parameter of the shape {shape} of {names}.")
    return found
