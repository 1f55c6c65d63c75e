"""Filling the optimizer's state from a PyTorch optimizer's `state_dict()`."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from gsgd_optax.core import trees
from gsgd_optax.core.composition import PresetState, pack_state, unpack_state
from gsgd_optax.core.state import MEAN_LOG_DECAY, StageState
from gsgd_optax.core.trees import Path, Tree
from gsgd_optax.precision import storage
from gsgd_optax.stages.learning_rate import LearningRateState
from gsgd_optax.state_import.arrays import convert_centered_moment, get_codes, import_arrays
from gsgd_optax.state_import.derived_scalars import derive_scalars
from gsgd_optax.state_import.matching import INJECTION_TYPES
from gsgd_optax.state_import.pytorch_layouts import infer_layouts
from gsgd_optax.state_import.pytorch_params import Match, TorchParam, match_params, read_params
from gsgd_optax.state_import.records import CENTERED_TYPES
from gsgd_optax.state_import.source_tree import SourceNode, flatten_one_level, raise_mismatch
from gsgd_optax.state_import.target_tree import (
    get_fields,
    list_stages,
    replace_fields,
    replace_scalars,
)

_TORCH_NAMES = {
    "nu_max": "max_exp_avg_sq",
    "sum_of_squares": "sum",
    "e_g": "square_avg",
    "e_x": "acc_delta",
}
_BUFFER_NAMES = {"mu", "nu", "variance", "trace", *_TORCH_NAMES}
_ACCEPT_HINT = "or pass check_hyperparameters=False to continue with the optimizer's values."


def get_state_dicts(source: Any) -> list[Any]:
    """The `state_dict()`s that `source` consists of, or none."""
    items = list(source) if type(source) in (list, tuple) else [source]
    is_torch = all(isinstance(x, Mapping) and {"state", "param_groups"} <= x.keys() for x in items)
    return items if is_torch else []


def import_pytorch_state(
    state: Any,
    params: Tree,
    state_dicts: list[Any],
    step_count: int | None,
    param_map: Any,
    check_hyperparameters: bool,
) -> Any:
    """The initial `state` with the buffers and step counts of `state_dicts`."""
    torch_params, stages = read_params(state_dicts, step_count), list_stages(state)
    has_state = any(param.state for param in torch_params)
    moments = {name for stage in stages for name in get_fields(stage)} - {"trace"}
    if moments and not has_state and any("dampening" in x.group for x in torch_params):
        raise_mismatch(f"source is SGD's, whose state has no {min(moments)}.")
    shapes = _get_buffer_shapes(state)
    matches = match_params(torch_params, shapes, params, param_map) if has_state else {}
    matches = infer_layouts(matches, shapes)
    imported = _import_node(state, matches, _get_count(state, matches, step_count or 0))
    for param in torch_params:
        for name in sorted(param.state.keys() - param.read_names - {"step"}):
            raise_mismatch(f"{param.location}/{name} has no counterpart in the optimizer's state.")
    if check_hyperparameters:
        rate_count = sum(isinstance(stage.values, LearningRateState) for stage in stages)
        _check_learning_rates(torch_params, max(rate_count, 1))
        for stage in stages:
            _check_learning_rates(_select_params(stage, matches), 1)
            if MEAN_LOG_DECAY in stage.scalars:
                _check_betas(_select_params(stage, matches), stage)
    return imported


def _get_buffer_shapes(state: Any) -> dict[Path, tuple[int, ...]]:
    """The shape at each path of the fields of the stages in `state`."""
    fields = (get_codes(x) for stage in list_stages(state) for x in get_fields(stage).values())
    return {path: x.shape for field in fields for path, x in trees.index_by_path(field).items()}


def _select_params(state: Any, matches: dict[Path, Match]) -> list[TorchParam]:
    """The parameters that `state` has buffers for."""
    return [matches[path].param for path in _get_buffer_shapes(state) if path in matches]


def _get_count(state: Any, matches: dict[Path, Match], default: int) -> int:
    steps = [param.state.get("step", default) for param in _select_params(state, matches)]
    return int(max(steps, default=default))


def _import_node(node: Any, matches: dict[Path, Match], count: int) -> Any:
    if isinstance(node, PresetState):
        return pack_state(_import_node(unpack_state(node), matches, count))
    if isinstance(node, StageState):
        return _import_stage(node, matches, count)
    if getattr(node, "_fields", None) == ("count",):  # A schedule's.
        return node._replace(count=np.int32(count))
    if isinstance(node, INJECTION_TYPES):
        node = node._replace(count=np.int32(count))
    elif isinstance(node, optax.MultiStepsState):
        node = node._replace(gradient_step=np.int32(count))
    elif isinstance(node, optax.MaskedState):  # Each group of a partition has its own count.
        count = _get_count(node, matches, count)
    children, structure = flatten_one_level(node)
    is_optax = type(node).__module__.startswith("optax.")
    is_wrapper = any(key.startswith("inner_") for key in children)
    if is_optax and not is_wrapper and jax.tree.leaves(node):
        raise_mismatch(f"a PyTorch state_dict has nothing for {type(node).__name__}.")
    if not children:
        return node
    return structure.unflatten([_import_node(x, matches, count) for x in children.values()])


def _import_stage(stage: StageState, matches: dict[Path, Match], count: int) -> StageState:
    fields, params = get_fields(stage), _select_params(stage, matches)
    for param in params:
        if (step := int(param.state.get("step", count))) != count:
            raise_mismatch(
                f"{param.location}/step is {step} and another is {count}, but the optimizer has "
                "one count for all. Choose it with step_count=."
            )
    for name in fields.keys() - _BUFFER_NAMES if matches or count else ():
        raise_mismatch(
            f"a PyTorch state_dict has nothing for {name} of {type(stage.values).__name__}: "
            "use the optimizer of gx.pytorch with the same name and options."
        )
    stage = replace_fields(stage, {x: _import_buffer(x, stage, matches) for x in fields})
    scalars = derive_scalars(stage, count, is_injected=False)
    if "has_started" in scalars:
        scalars["has_started"] = bool(params)
    if MEAN_LOG_DECAY in scalars and stage.values._fields == ("mu",) and params:
        scalars[MEAN_LOG_DECAY] = _import_decay(params, count, scalars[MEAN_LOG_DECAY])
    return replace_scalars(stage, scalars, count, count)


def _import_buffer(name: str, stage: StageState, matches: dict[Path, Match]) -> Any:
    initial = get_fields(stage)[name]
    arrays = trees.index_by_path(storage.unpack(initial))  # Kept where a parameter has no state.
    for path in arrays.keys() & matches.keys():
        param, convert_layout = matches[path]
        array = param.read_array(_get_torch_name(name, stage, param))
        if name == "variance":
            array = convert_centered_moment(array, param.read_array("grad_avg"), name)
        arrays[path] = np.asarray(convert_layout(array))
    return import_arrays(initial, SourceNode.from_arrays((name,), arrays))


def _get_torch_name(name: str, stage: StageState, param: TorchParam) -> str:
    is_muon, is_debiased = "ns_steps" in param.group, MEAN_LOG_DECAY in stage.scalars
    if isinstance(stage.values, CENTERED_TYPES):
        return "grad_avg" if name == "mu" else "square_avg"
    if name == "mu":
        return "momentum_buffer" if is_muon else "exp_avg"
    if name == "nu" and not is_debiased:
        return "exp_inf" if "exp_inf" in param.state else "square_avg"
    if name == "trace" and not is_muon:
        return "momentum_buffer"
    return "exp_avg_sq" if name == "nu" else _TORCH_NAMES.get(name, name)


def _import_decay(params: list[TorchParam], count: int, initial: Any) -> Any:
    """The first moment's `mean_log_decay`, which NAdam stores as `mu_product`."""
    first_decay, beta = math.exp(initial), float(params[0].group.get("betas", (math.nan,))[0])
    if "mu_product" in params[0].state:
        is_target_nadam = not math.isclose(first_decay, beta, rel_tol=1e-5)
    else:
        is_target_nadam = 0.5 < first_decay / beta < 0.51  # Its first decay is just above β₁ / 2.
    if not is_target_nadam:
        return initial
    product = min(float(param.read_array("mu_product")) for param in params)
    # The initial value is exact for a constant decay, whereas a running product has rounding error.
    if count == 0 or math.isclose(1 - product, -math.expm1(count * float(initial)), rel_tol=1e-4):
        return initial
    return math.log(max(product, np.finfo(initial.dtype).epsneg)) / count


def _check_learning_rates(params: list[TorchParam], max_count: int) -> None:
    rates = {float(x.group.get("initial_lr", x.group.get("lr", 0))) for x in params}
    if len(rates) > max_count:
        raise_mismatch(
            f"its parameter groups have the learning rates {sorted(rates)}, where the optimizer "
            f"has {max_count}. Give each group its optimizer with optax.partition, {_ACCEPT_HINT}"
        )


def _check_betas(params: list[TorchParam], stage: StageState) -> None:
    """A moment's bias correction needs the decay that it was averaged with."""
    index, decay = int("nu" in stage.values._fields), math.exp(stage.scalars[MEAN_LOG_DECAY])
    for param in params:
        betas = param.group.get("betas")  # NAdam stores its own product of the first decays.
        if betas is None or ("mu_product" in param.state and not index):
            continue
        if not math.isclose(1 - float(betas[index]), 1 - decay, rel_tol=1e-3):
            raise_mismatch(
                f"{param.location} has betas[{index}]={betas[index]}, and the optimizer has "
                f"{decay:.6g}. Give the optimizer betas={tuple(betas)}, {_ACCEPT_HINT}"
            )
