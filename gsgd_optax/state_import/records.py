"""The state of one transform of the source, under this package's field names."""

import dataclasses
from typing import Any

import numpy as np

from gsgd_optax.core.state import FirstMomentState
from gsgd_optax.stages import second_moment
from gsgd_optax.stages.correction import AdaDeltaStepState
from gsgd_optax.stages.factored_moment import FactoredMomentState
from gsgd_optax.stages.first_moment import TraceState
from gsgd_optax.stages.heavy_ball import HeavyBallState
from gsgd_optax.stages.mixed_moment import TwoMomentState
from gsgd_optax.state_import.arrays import convert_centered_moment, decode_array
from gsgd_optax.state_import.source_tree import SourceNode

CENTERED_TYPES = (second_moment.CenteredMomentState, second_moment.VarianceState)
_CENTERED_ALIASES = {"nu": "variance", "variance": "nu"}
_ADAM_TYPES = (FirstMomentState, second_moment.SecondMomentState)

# For each of optax's state types, the built-in states whose fields mean the same.
_STAGE_TYPES: dict[str, tuple[type, ...]] = {
    "ScaleByAdamState": _ADAM_TYPES,
    "ScaleByBeliefState": _ADAM_TYPES,
    "ScaleByAmsgradState": (FirstMomentState, second_moment.MaxSecondMomentState),
    "ScaleByAdemamixState": (TwoMomentState, second_moment.SecondMomentState),
    "ScaleByLionState": (FirstMomentState,),
    "MuonState": (FirstMomentState,),
    "ScaleByRssState": (second_moment.SumOfSquaresState,),
    "ScaleByRmsState": (second_moment.SecondMomentState,),
    "ScaleByRmsWithCountState": (second_moment.SecondMomentState,),
    "ScaleByRStdDevState": CENTERED_TYPES,
    "ScaleByRStdDevWithCountState": CENTERED_TYPES,
    "ScaleByAdaDeltaState": (second_moment.AdaDeltaMomentState, AdaDeltaStepState),
    "FactoredState": (FactoredMomentState,),
    "TraceState": (TraceState, HeavyBallState),
    "EmaState": (FirstMomentState, HeavyBallState),
}
_REDUNDANT_FIELDS = ("count", "count_m2", "ns_coeffs")
_MOMENT_FIELDS = ("mu", "nu", "nu_max", "m1", "m2", "v", "v_row", "v_col", "ema")
MUON_LABELS = {"matrices": "muon", "auxiliary": "adam"}  # This package's, and optax's.


@dataclasses.dataclass(eq=False)
class Record:
    """A transform's state. Fields are removed as they are imported, and none may remain.

    Heavy ball's `trace` is named `last_step` here, since `momentum_buffer` has a `trace` too.
    """

    node: SourceNode
    fields: dict[str, SourceNode]
    counter: SourceNode = dataclasses.field(default_factory=SourceNode)  # The parent of `count`.
    is_own: bool = False  # Whether it is a stage or a preset of this package.
    stage_types: tuple[type, ...] | None = None  # The built-in states that may read it, or any.
    packed_scalars: list[float] | None = None  # A preset's, until they are imported.
    preset: "Record | None" = None  # The preset that it is inside.
    is_read: bool = False

    def has_fields(self, values: Any, names: list[str]) -> bool:
        """Whether it still has the fields `names` for the stage with these `values`."""
        is_built_in = type(values).__module__.startswith("gsgd_optax.")
        if is_built_in and not (self.stage_types is None or isinstance(values, self.stage_types)):
            return False
        aliases = _CENTERED_ALIASES if isinstance(values, CENTERED_TYPES) else {}
        return all(name in self.fields or aliases.get(name) in self.fields for name in names)

    def pop_field(self, name: str) -> SourceNode:
        """Remove a field that `has_fields` found. A centred moment may have its other form."""
        self.is_read = True
        if name in self.fields:
            return self.fields.pop(name)
        means = self.node["mu"].arrays
        return self.fields.pop(_CENTERED_ALIASES[name]).map_arrays(
            lambda path, x: convert_centered_moment(x, means[path], name)
        )


def read_preset_record(node: SourceNode) -> Record:
    node["counter"]["count"].get_scalar()  # Raises if the state has a leading axis.
    scalars = np.atleast_1d(np.asarray(node["scalars"].arrays[()])).tolist()
    return Record(node, {}, node["counter"], is_own=True, packed_scalars=scalars)


def read_values_record(node: SourceNode, preset: Record | None) -> Record:
    """A stage's `values`. Inside a preset, any other transform's state looks the same."""
    fields = {"": node} if node.array is not None else node.fields
    fields.pop("inner_state", None)
    slot = fields.pop("slot", SourceNode()).fields
    fields |= {"last_step" if name == "trace" else name: x for name, x in slot.items()}
    return Record(node, fields, is_own=True, preset=preset)


def read_stage_record(node: SourceNode) -> Record:
    fields = read_values_record(node["values"], None).fields | node["scalars"].fields
    return Record(node["values"], fields, node["counter"], is_own=True)


def read_optax_record(node: SourceNode, is_last: bool, earlier: list[Record]) -> Record:
    """`is_last` tells whether the transform ends a chain of several, after its learning rate."""
    fields = {name: x for name, x in node.fields.items() if name not in _REDUNDANT_FIELDS}
    stage_types = None if node.type_name is None else _STAGE_TYPES.get(node.type_name, ())
    if node.array is not None:
        fields = {"": node}
    elif node.fields.keys() == {"mu", "nu"} and node.type_name is None:
        stage_types = CENTERED_TYPES
    elif fields.keys() == {"trace"} and is_last:
        fields = {"last_step": fields["trace"]}
    elif fields.keys() == {"ema"}:
        if any("v_row" in record.fields for record in earlier):  # Adafactor negates it afterwards.
            fields = {"last_step": fields["ema"].map_arrays(lambda _, x: -decode_array(x))}
        else:
            fields = {"mu": fields["ema"]}
    elif fields.keys() == {"v", "v_row", "v_col"}:
        fields["v"] = _drop_factored_leaves(node)
        fields = {name: x for name, x in fields.items() if x.arrays}
    # Other transforms, such as reduce_on_plateau, have a `count` that is not the step count.
    has_step_count = node.has_only_fields(*_REDUNDANT_FIELDS, *_MOMENT_FIELDS)
    return Record(node, fields, node if has_step_count else SourceNode(), stage_types=stage_types)


def _drop_factored_leaves(node: SourceNode) -> SourceNode:
    """Adafactor's `v` without the placeholders that optax keeps at the factored leaves."""
    factors = node["v_row"].arrays, node["v_col"].arrays

    def is_factored(path: tuple[str, ...]) -> bool:
        return any(np.shape(arrays.get(path, 0)) != (1,) for arrays in factors)

    return node["v"].map_arrays(lambda path, x: None if is_factored(path) else x)
