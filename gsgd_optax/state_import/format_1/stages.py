"""Format 1's stages, which were a `count` and a dict `kept`, and their int8 buffers."""

import math
from typing import Any

import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.state import MEAN_LOG_DECAY
from gsgd_optax.stages.quasi_newton import QuasiNewtonState
from gsgd_optax.state_import.format_1.eigenbasis import convert_auto, convert_eigenbases
from gsgd_optax.state_import.format_1.quasi_newton import convert_quasi_newton_state
from gsgd_optax.state_import.source_tree import SourceNode, combine_codes, read_source
from gsgd_optax.state_import.target_tree import iterate_values

_FIELD_NAMES = {
    "buffer": "trace",
    "center": "mu",
    "nu_step": "e_x",
    "policy": "policy_state",
    "wait": "steps_to_refresh",
    "inner": "inner_state",
}
_SLOT_NAMES = {"last_step": "trace", "rule": "rule_state"}
_SCALAR_NAMES = {"mass": MEAN_LOG_DECAY, "started": "has_started", "rate": "last_learning_rate"}
_SCALAR_NAMES |= {name: name for name in ("momentum", "lookahead", "next_momentum")}
_SQUARE_NAMES = {"nu", "variance", "sum_of_squares", "e_g"}  # Format 1 called each of them `nu`.
_INT8_BLOCK_SIZE = 32
_INT8_DROPPED_BITS = 20  # Of float32's 23 mantissa bits.


def convert_format_1(source: SourceNode, target: Any) -> SourceNode:
    """Rewrite each format-1 stage of `source`. `target` is the optimizer's initial state."""
    if not any(map(_is_stage, source.iterate_nodes())):
        return source
    all_values = iterate_values(target, tuple)
    square_names = (name for x in all_values for name in x._fields if name in _SQUARE_NAMES)
    searches = iterate_values(target, QuasiNewtonState)

    def convert_node(node: SourceNode) -> SourceNode:
        if not _is_stage(node):
            return combine_codes(node, "exponents", _decode_int8)
        stage = _convert_stage(node, next(square_names, "nu") if node["kept"]["nu"].arrays else "")
        if "base" in stage["values"].fields and (search := next(searches, None)):
            values = convert_quasi_newton_state(stage["values"].to_dicts(), search)
            return stage.replace_children(values=read_source(values, node.path))
        return stage

    return convert_eigenbases(convert_auto(source.map_nodes(convert_node), target), target)


def _is_stage(node: SourceNode) -> bool:
    return "kept" in node.children and node.has_only_fields("count", "kept")


def _convert_stage(node: SourceNode, square_name: str) -> SourceNode:
    """The fields of a `StageState`. `square_name` is the target's name for the stage's `nu`."""
    kept, count = node["kept"].fields, node["count"].get_scalar()
    counter = {"count": node["count"], "rounding_count": kept.pop("dither", None)}
    scalars = {new: kept.pop(old) for old, new in _SCALAR_NAMES.items() if old in kept}
    if mass := scalars.get(MEAN_LOG_DECAY):  # It was the bias correction itself.
        product = max(1 - mass.get_scalar(), float(np.finfo(np.float32).epsneg))
        scalars[MEAN_LOG_DECAY] = read_source(math.log(product) / max(count, 1), mass.path)
    slot = {new: kept.pop(old) for old, new in _SLOT_NAMES.items() if old in kept}
    names = _FIELD_NAMES | {"nu": "variance" if "center" in kept else square_name}
    values = read_source({names.get(k, k): x for k, x in kept.items()} | {"slot": slot}, node.path)
    return read_source({"counter": counter, "scalars": scalars, "values": values}, node.path)


def _decode_int8(codes: Any, exponents: Any) -> np.ndarray:
    """The float32 values. A code counts eighths of an octave up from its block's lowest level."""
    codes, exponents = np.asarray(codes), np.asarray(exponents, np.int32)
    if trees.is_float(codes):  # A complex leaf was stored unquantized.
        return codes
    shape = codes.shape or (1,)
    divisible_axes = [axis for axis, length in enumerate(shape) if length % _INT8_BLOCK_SIZE == 0]
    axis = divisible_axes[-1] if divisible_axes else shape.index(max(shape))
    lowest_levels = (exponents + 1) * 8 - (np.iinfo(codes.dtype).max + 1)
    lowest_levels = lowest_levels.take(np.arange(shape[axis]) // _INT8_BLOCK_SIZE, axis)
    code = codes.astype(np.int32).reshape(shape)
    levels = np.where(code == 0, 0, np.abs(code) + lowest_levels).astype(np.uint32)
    magnitude = (levels << _INT8_DROPPED_BITS).view(np.float32)
    return np.where(code < 0, -magnitude, magnitude).reshape(codes.shape)
