"""Filling one stage's fields and scalars from the records of a source."""

import math
from typing import Any

import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.core.state import MEAN_LOG_DECAY, Counter, StageState
from gsgd_optax.state_import.arrays import get_codes, has_arrays
from gsgd_optax.state_import.optax_records import CENTERED_TYPES
from gsgd_optax.state_import.records import Record
from gsgd_optax.state_import.scope import Scope
from gsgd_optax.state_import.source_tree import SourceNode, decode_array, raise_mismatch
from gsgd_optax.state_import.stage_tree import list_stages

_CENTERED_ALIASES = {"nu": "variance", "variance": "nu"}
_TRACE_HINT = (
    " A trace after the learning rate (optax.rmsprop, optax.lars) is heavy_ball's last step, and "
    "one before it (optax.sgd) is momentum_buffer's."
)


def get_fields(values: Any) -> dict[str, Any]:
    """A stage's fields that hold arrays, under the names of a `Record`, less its inner stages."""
    fields = values._asdict()
    if isinstance(fields.get("slot"), dict):
        fields |= {"last_step" if k == "trace" else k: x for k, x in fields.pop("slot").items()}
    return {name: x for name, x in fields.items() if name != "inner_state" and has_arrays(x)}


def get_buffer_shapes(state: Any) -> dict[trees.Path, tuple[int, ...]]:
    """The shape at each path of the fields of the stages in `state`."""
    fields = (x for stage in list_stages(state) for x in get_fields(stage.values).values())
    indexed = (trees.index_by_path(get_codes(field)) for field in fields)
    return {path: x.shape for arrays in indexed for path, x in arrays.items()}


def replace_fields(values: Any, fields: dict[str, Any]) -> Any:
    """The inverse of `get_fields`."""
    if not isinstance(getattr(values, "slot", None), dict):
        return values._replace(**fields)
    fields = {"trace" if name == "last_step" else name: x for name, x in fields.items()}
    slot = {name: fields.pop(name, x) for name, x in values.slot.items()}
    return values._replace(**fields, slot=slot)


def _find_source_name(name: str, values: Any, record: Record) -> str | None:
    aliases = _CENTERED_ALIASES if isinstance(values, CENTERED_TYPES) else {}
    return next((key for key in (name, aliases.get(name)) if key in record.fields), None)


def find_record(values: Any, names: list[str], scope: Scope) -> Record:
    """The first record that still has all the fields `names` of the stage with these `values`."""
    is_built_in = type(values).__module__.startswith("gsgd_optax.")
    for record in scope.records:
        types = record.stage_types
        is_allowed = types is None or not is_built_in or isinstance(values, tuple(types))
        if is_allowed and all(_find_source_name(name, values, record) for name in names):
            return record
        if record.preset is not None and record.fields:
            break  # A preset's scalars are stored by position, so its stages must keep their order.
    hint = _TRACE_HINT if {"trace", "last_step"} & set(names) else ""
    return raise_mismatch(
        f"{type(values).__name__} needs {', '.join(names)}, but {scope.node.name} has no "
        f"matching state. {scope.describe_fields()}{hint}"
    )


def take_field(name: str, values: Any, record: Record) -> SourceNode:
    """Remove a field from `record`, converting between the two forms of a centred moment."""
    source_name = _find_source_name(name, values, record) or name
    field = record.fields.pop(source_name)
    if source_name == name or not isinstance(values, CENTERED_TYPES):
        return field
    means = record.node["mu"].arrays

    def convert_leaf(path: trees.Path, x: Any) -> Any:
        return convert_centered_moment(decode_array(x), decode_array(means[path]), name)

    return field.map_arrays(convert_leaf)


def convert_centered_moment(x: Any, mean: Any, name: str) -> Any:
    """`nu` from the variance `x`, or `variance` from the mean square `x`."""
    mean_square = abs(mean) ** 2
    if name == "nu":
        return x + mean_square
    return (x - mean_square).clip(np.finfo(x.dtype).eps * x)


def compute_mean_log_decay(decay_product: float, count: int, initial: Any) -> Any:
    """The scalar that gives the bias correction 1 − `decay_product` after `count` steps."""
    # The initial value is exact for a constant decay, whereas a running product has rounding error.
    correction = -math.expm1(count * float(initial))
    if count == 0 or math.isclose(1 - decay_product, correction, rel_tol=1e-4):
        return initial
    return math.log(max(decay_product, np.finfo(initial.dtype).epsneg)) / count


def derive_scalar(name: str, stage: StageState, count: int | None, is_injected: bool) -> Any:
    """A scalar that optax and PyTorch do not store. NaN is for `recompute_scalars` to replace."""
    if name == MEAN_LOG_DECAY and count is None:
        raise_mismatch(
            f"{type(stage.values).__name__} corrects its bias, which needs a count that the "
            "source lacks. Pass step_count=."
        )
    if name == "has_started":
        traces = trees.flatten(get_codes(stage.values.trace))[0]
        return float(bool(count) or any(x.any() for x in traces))
    if name in ("momentum", "lookahead") or (name == MEAN_LOG_DECAY and is_injected):
        return math.nan
    return stage.scalars[name]


def import_scalars(stage: StageState, record: Record | None, scope: Scope) -> dict[str, Any]:
    """`stage` has its imported values, which came from `record` unless it has none."""
    return {name: _import_scalar(name, stage, record, scope) for name in sorted(stage.scalars)}


def _import_scalar(name: str, stage: StageState, record: Record | None, scope: Scope) -> Any:
    if record is None or record.is_own:
        for candidate in scope.records:
            if candidate.packed_scalars:
                return candidate.packed_scalars.pop(0).get_scalar()
            if record not in (None, candidate) or not candidate.is_own:
                continue
            if name in candidate.fields:
                return candidate.fields.pop(name).get_scalar()
    stored_by = record or next((x for x in scope.records if x.is_own), None)
    if stored_by is not None and stored_by.is_own:
        raise_mismatch(
            f"{type(stage.values).__name__} needs the scalar {name}, which "
            f"{(record or scope).node.name} lacks."
        )
    count = scope.count if record is not None else scope.count or 0
    return derive_scalar(name, stage, count, scope.has_injection and record is not None)


def build_stage(
    stage: StageState, scalars: dict[str, Any], count: int, rounding_count: int | None = None
) -> StageState:
    """`stage` with these scalars and counts. `rounding_count` is `count` by default."""
    rounding_count = count if rounding_count is None else rounding_count
    has_rounding = stage.counter.rounding_count is not None
    counts: Any = np.int32(count), np.uint32(rounding_count) if has_rounding else None
    scalars = {name: np.asarray(x, stage.scalars[name].dtype) for name, x in scalars.items()}
    return StageState(Counter(*counts), scalars, stage.values)
