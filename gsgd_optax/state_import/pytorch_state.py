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
from gsgd_optax.state_import import stage_fields
from gsgd_optax.state_import.arrays import import_arrays
from gsgd_optax.state_import.injection import INJECTION_TYPES
from gsgd_optax.state_import.optax_records import CENTERED_TYPES
from gsgd_optax.state_import.pytorch_params import Match, TorchParam, match_params, read_params
from gsgd_optax.state_import.source_tree import SourceNode, flatten_one_level, raise_mismatch
from gsgd_optax.state_import.stage_tree import iterate_values, list_stages

_TORCH_NAMES = {
    "nu_max": "max_exp_avg_sq",
    "sum_of_squares": "sum",
    "e_g": "square_avg",
    "e_x": "acc_delta",
}
_ACCEPT_HINT = "or pass check_hyperparameters=False to continue with the optimizer's values."
_BUFFER_NAMES = {"mu", "nu", "variance", "trace", *_TORCH_NAMES}


def get_state_dicts(source: Any) -> list[Any]:
    """The `state_dict()`s that `source` consists of, or none."""
    items = list(source) if type(source) in (list, tuple) else [source]
    is_torch = all(isinstance(x, Mapping) and {"state", "param_groups"} <= x.keys() for x in items)
    return items if is_torch else []


def _to_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if tensor.element_size() < 4 else tensor  # NumPy has no bfloat16.
    return np.asarray(tensor)


def _get_torch_name(name: str, stage: StageState, match: Match) -> str:
    is_muon, is_debiased = "ns_steps" in match.param.group, MEAN_LOG_DECAY in stage.scalars
    if isinstance(stage.values, CENTERED_TYPES):
        return "grad_avg" if name == "mu" else "square_avg"
    if name == "mu":
        return "momentum_buffer" if is_muon else "exp_avg"
    if name == "nu" and not is_debiased:
        return "exp_inf" if "exp_inf" in match.param.state else "square_avg"
    if name == "trace" and not is_muon:
        return "momentum_buffer"
    return "exp_avg_sq" if name == "nu" else _TORCH_NAMES.get(name, name)


def _is_other_transform(node: Any, children: dict[str, Any]) -> bool:
    """Whether a node is the state of an optax transform that has arrays and wraps no other."""
    is_optax = type(node).__module__.startswith("optax.") and bool(jax.tree.leaves(node))
    return is_optax and not any(key.startswith("inner_") for key in children)


def import_pytorch_state(
    state: Any,
    params: Tree,
    state_dicts: list[Any],
    step_count: int | None,
    param_map: Any,
    check_hyperparameters: bool,
) -> Any:
    """The initial `state` with the buffers and step counts of `state_dicts`."""
    torch_params = read_params(state_dicts)
    weight_paths = trees.index_by_path(params).keys()
    shapes = {
        path: x for path, x in stage_fields.get_buffer_shapes(state).items() if path in weight_paths
    }
    has_state = any(param.state for param in torch_params)
    matches = match_params(torch_params, shapes, params, param_map) if has_state else {}
    fields = {name for x in list_stages(state) for name in stage_fields.get_fields(x.values)}
    if not has_state and fields - {"trace"} and any("dampening" in x.group for x in torch_params):
        raise_mismatch(f"source is SGD's, whose state has no {min(fields - {'trace'})}.")
    importer = _Importer(matches, step_count)
    has_scheduler = any("initial_lr" in param.group for param in torch_params)
    if has_scheduler and step_count is None and not any("step" in x.state for x in torch_params):
        raise_mismatch(
            "source/param_groups has an initial_lr, so a scheduler was used, but source/state has "
            "no step. Pass step_count=, the number of optimizer steps taken."
        )
    imported = importer.import_node(state, importer.get_count(state))
    for param in torch_params:
        for name in sorted(param.state.keys() - {"step"}):
            if (param.index, name) not in importer.read_fields:
                raise_mismatch(
                    f"{param.location}/{name} has no counterpart in the optimizer's state."
                )
    if check_hyperparameters:
        rate_count = len(list(iterate_values(state, LearningRateState)))
        _check_learning_rates(torch_params, max(rate_count, 1))
        for stage in list_stages(state):
            stage_params = [match.param for match in importer.select_matches(stage)]
            _check_learning_rates(stage_params, 1)
            _check_betas(stage_params, stage)
    return imported


def _check_learning_rates(params: list[TorchParam], max_count: int) -> None:
    rates = {float(x.group.get("initial_lr", x.group.get("lr", 0))) for x in params}
    if len(rates) > max_count:
        raise_mismatch(
            f"its parameter groups have the learning rates {sorted(rates)}, where the optimizer "
            f"has {max_count}. Give each group its optimizer with optax.partition, {_ACCEPT_HINT}"
        )


def _check_betas(params: list[TorchParam], stage: StageState) -> None:
    """A moment's bias correction needs the decay that it was averaged with."""
    index, decay = int("nu" in stage.values._fields), math.exp(stage.scalars.get(MEAN_LOG_DECAY, 0))
    for param in params if MEAN_LOG_DECAY in stage.scalars else ():
        betas = param.group.get("betas")  # NAdam stores its own product of the first decays.
        if betas is None or ("mu_product" in param.state and not index):
            continue
        if not math.isclose(1 - float(betas[index]), 1 - decay, rel_tol=1e-3):
            raise_mismatch(
                f"{param.location} has betas[{index}]={betas[index]}, and the optimizer has "
                f"{decay:.6g}. Give the optimizer betas={tuple(betas)}, {_ACCEPT_HINT}"
            )


class _Importer:
    def __init__(self, matches: dict[Path, Match], step_count: int | None) -> None:
        self.matches, self.step_count = matches, step_count
        self.read_fields: set[tuple[int, str]] = set()

    def get_count(self, state: Any, default: int = 0) -> int:
        """The largest step count of the parameters that `state` has buffers for."""
        steps = [x.param.state.get("step", default) for x in self.select_matches(state)]
        return int(max(steps, default=default)) if self.step_count is None else self.step_count

    def import_node(self, node: Any, count: int) -> Any:
        if isinstance(node, PresetState):
            return pack_state(self.import_node(unpack_state(node), count))
        if isinstance(node, StageState):
            return self._import_stage(node, count)
        if getattr(node, "_fields", None) == ("count",):  # A schedule's.
            return node._replace(count=np.int32(count))
        if isinstance(node, INJECTION_TYPES):
            node = node._replace(count=np.int32(count))
        elif isinstance(node, optax.MultiStepsState):
            node = node._replace(gradient_step=np.int32(count))
        children, structure = flatten_one_level(node)
        if isinstance(node, optax.MaskedState):  # Each group of a partition has its own count.
            count = self.get_count(node, count)
        elif _is_other_transform(node, children):
            raise_mismatch(f"a PyTorch state_dict has nothing for {type(node).__name__}.")
        if not children:
            return node
        return structure.unflatten([self.import_node(x, count) for x in children.values()])

    def select_matches(self, state: Any) -> list[Match]:
        return [
            self.matches[path]
            for path in stage_fields.get_buffer_shapes(state)
            if path in self.matches
        ]

    def _read_array(self, match: Match, name: str) -> np.ndarray:
        if name not in match.param.state:
            raise_mismatch(
                f"{match.param.location}/{name} is missing. It has {sorted(match.param.state)}: "
                "use the optimizer of gx.pytorch with the same name and options."
            )
        self.read_fields.add((match.param.index, name))
        return _to_numpy(match.param.state[name])

    def _import_field(self, name: str, field: Any, stage: StageState) -> Any:
        arrays = trees.index_by_path(storage.unpack(field))  # Kept where a parameter has no state.
        for path in arrays.keys() & self.matches.keys():
            match = self.matches[path]
            array = self._read_array(match, _get_torch_name(name, stage, match))
            if name == "variance":
                mean = self._read_array(match, "grad_avg")
                array = stage_fields.convert_centered_moment(array, mean, name)
            arrays[path] = np.asarray(match.convert_layout(array))
        return import_arrays(field, SourceNode.from_arrays((name,), arrays))

    def _import_stage(self, stage: StageState, count: int) -> StageState:
        matches = self.select_matches(stage)
        for match in matches if self.step_count is None else ():
            if (step := int(match.param.state.get("step", count))) != count:
                raise_mismatch(
                    f"{match.param.location}/step is {step} and another is {count}, but the "
                    "optimizer has one count for all. Choose it with step_count=."
                )
        fields = stage_fields.get_fields(stage.values)
        for name in fields.keys() - _BUFFER_NAMES if self.matches or count else ():
            raise_mismatch(
                f"a PyTorch state_dict has nothing for {name} of {type(stage.values).__name__}: "
                "use the optimizer of gx.pytorch with the same name and options."
            )
        imported = {name: self._import_field(name, x, stage) for name, x in fields.items()}
        stage = stage._replace(values=stage_fields.replace_fields(stage.values, imported))
        scalars = {x: stage_fields.derive_scalar(x, stage, count, False) for x in stage.scalars}
        if "has_started" in scalars:
            scalars["has_started"] = float(bool(matches))
        if MEAN_LOG_DECAY in scalars and stage.values._fields == ("mu",) and matches:
            scalars[MEAN_LOG_DECAY] = self._import_decay(matches, count, scalars[MEAN_LOG_DECAY])
        return stage_fields.build_stage(stage, scalars, count)

    def _import_decay(self, matches: list[Match], count: int, initial: Any) -> Any:
        """The first moment's `mean_log_decay`, which NAdam stores as `mu_product`."""
        first_decay, param = math.exp(initial), matches[0].param
        beta = float(param.group.get("betas", (math.nan,))[0])
        if "mu_product" not in param.state:
            # NAdam's first decay is just above β₁ / 2.
            is_nadam = 0.5 < first_decay / beta < 0.51
        else:
            is_nadam = not math.isclose(first_decay, beta, rel_tol=1e-5)
        if not is_nadam:
            return initial
        products = [float(self._read_array(match, "mu_product")) for match in matches]
        return stage_fields.compute_mean_log_decay(min(products), count, initial)
