"""Format 1's stages, which were a `count` and a dict `kept`."""

import dataclasses
import math
from typing import Any

import numpy as np

from gsgd_optax.core.state import MEAN_LOG_DECAY
from gsgd_optax.stages.eigenbasis import EigenbasisState
from gsgd_optax.stages.learning_rate import LearningRateState
from gsgd_optax.stages.quasi_newton import QuasiNewtonState
from gsgd_optax.stages.relative_step import InitialRmsState
from gsgd_optax.state_import.format_1.eigenbasis import convert_eigenbasis, rotate_moments_out
from gsgd_optax.state_import.format_1.int8 import decode_int8
from gsgd_optax.state_import.format_1.quasi_newton import convert_quasi_newton_state
from gsgd_optax.state_import.source_tree import SourceNode, combine_codes, read_source
from gsgd_optax.state_import.stage_tree import iterate_values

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
_RENAMED_SQUARES = {"sum_of_squares", "e_g"}  # Format 1 called both `nu`.


def convert_format_1(source: SourceNode, target: Any) -> SourceNode:
    """Rewrite each format-1 stage of `source`. `target` is the optimizer's initial state."""
    square_names = {"nu", "variance", *_RENAMED_SQUARES}
    squares = (x for x in iterate_values(target, tuple) if square_names.intersection(x._fields))
    eigenbases, searches, rms_states, rates = (
        iterate_values(target, values_type)
        for values_type in (EigenbasisState, QuasiNewtonState, InitialRmsState, LearningRateState)
    )

    def convert_node(node: SourceNode) -> SourceNode:
        if "exponents" in node.fields and node.has_only_fields("codes", "exponents"):
            return combine_codes(node, "exponents", decode_int8)
        return convert_stage(node) if _is_stage(node) else convert_auto(node)

    def convert_stage(node: SourceNode) -> SourceNode:
        kept, count = node["kept"].fields, node["count"].get_scalar()
        names = _FIELD_NAMES | ({"nu": "variance"} if "center" in kept else {})
        if "nu" in kept:
            fields = getattr(next(squares, None), "_fields", ())
            names |= dict(zip(["nu"], _RENAMED_SQUARES.intersection(fields), strict=False))
        counter = {"count": node["count"], "rounding_count": kept.pop("dither", None)}
        scalars = {new: kept.pop(old) for old, new in _SCALAR_NAMES.items() if old in kept}
        if mass := scalars.get(MEAN_LOG_DECAY):  # It was the bias correction itself.
            product = max(1 - mass.get_scalar(), float(np.finfo(np.float32).epsneg))
            scalars[MEAN_LOG_DECAY] = SourceNode(
                mass.path, array=np.asarray(math.log(product) / max(count, 1))
            )
        slot = {new: kept.pop(old) for old, new in _SLOT_NAMES.items() if old in kept}
        values = node.with_children({names.get(k, k): x for k, x in kept.items()} | {"slot": slot})
        if "base" in kept and (search := next(searches, None)):
            values = read_source(convert_quasi_newton_state(values.to_dicts(), search), node.path)
        return node.with_children({"counter": counter, "scalars": scalars, "values": values})

    def convert_auto(chain: SourceNode) -> SourceNode:
        """Today's `auto` keeps m outside the basis, and measures its scales and its rate anew."""
        stages = list(chain.fields.values())
        if not any("steps_to_refresh" in x["values"].fields for x in stages):
            return chain
        rms = next(rms_states, None)
        children = dict(chain.children)
        for key, stage in chain.fields.items():
            values, outer_stages = stage["values"], []
            if "steps_to_refresh" in values.fields and (basis := next(eigenbases, None)):
                if rms is not None:
                    *inner, first_moment = values["inner_state"].fields.values()
                    first_moment = rotate_moments_out(first_moment, values["bases"])
                    outer_stages = [first_moment.replace_children(scalars=None)]
                    values = values.replace_children(inner_state=inner)
                values = convert_eigenbasis(values, basis)
            elif "policy_state" in values.fields and rms is not None:
                outer_stages = [stage.replace_children(scalars=None, values=read_source(rms))]
                values = read_source(next(rates))
            children[key] = stage.with_children(
                [*outer_stages, stage.replace_children(values=values)]
            )
        return dataclasses.replace(chain, children=children)

    is_format_1 = any(map(_is_stage, source.iterate_nodes()))
    return source.map_nodes(convert_node) if is_format_1 else source


def _is_stage(node: SourceNode) -> bool:
    return "kept" in node.children and node.has_only_fields("count", "kept")
