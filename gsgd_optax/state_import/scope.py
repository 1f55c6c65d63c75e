"""The transforms of a source that advance together, and so share one step count."""

import dataclasses
import functools
from typing import Any, NoReturn

from gsgd_optax.core.composition import PresetState
from gsgd_optax.core.state import StageState
from gsgd_optax.precision.master_weights import MasterWeightsState
from gsgd_optax.state_import import records
from gsgd_optax.state_import.records import Record
from gsgd_optax.state_import.source_tree import SourceNode, is_chain, raise_mismatch

_TRACE_HINT = (
    " A trace after the learning rate (optax.rmsprop, optax.lars) is heavy_ball's last step, and "
    "one before it (optax.sgd) is momentum_buffer's."
)


@dataclasses.dataclass
class Scope:
    """The records of nested chains, through the wrappers that do not change when they step.

    Another wrapper, such as `MultiSteps` or `partition`, is one record with scopes inside it.
    """

    node: SourceNode
    step_count: int | None = None  # The caller's, which overrides the source's.
    default_count: int | None = None  # An enclosing wrapper's.
    preset: Record | None = None  # The preset around this scope.
    has_injection: bool = False  # Whether it is inside the source's inject_hyperparams.

    def __post_init__(self) -> None:
        self.records: list[Record] = [] if self.preset is None else [self.preset]
        self.injections: list[SourceNode] = []
        self._read_node(self.node, self.preset)
        self._counters = [record.counter for record in self.records] + self.injections

    @functools.cached_property
    def count(self) -> int | None:
        """The number of steps taken, or None if the source does not store it."""
        if self.step_count is not None:
            return self.step_count
        counts = {int(node.get_scalar()): node.name for node in self._list_counts("count")}
        if len(counts) > 1:
            listed = ", ".join(f"{name} is {count}" for count, name in counts.items())
            raise_mismatch(f"{listed}, but the stages have one count. Choose it with step_count=.")
        return next(iter(counts), self.default_count)

    @property
    def rounding_count(self) -> int:
        return next((x.get_scalar() for x in self._list_counts("rounding_count")), self.count or 0)

    def find_stage_record(self, values: Any, names: list[str]) -> Record:
        """The first record that still has the fields `names` of the stage with these `values`."""
        for record in self.records:
            if record.has_fields(values, names):
                return record
            if record.preset is not None and record.fields:
                break  # A preset stores its scalars by position, so its stages keep their order.
        hint = _TRACE_HINT if {"trace", "last_step"} & set(names) else ""
        return self.raise_missing(values, names, hint)

    def pop_scalars(self, stage: StageState, record: Record | None) -> dict[str, Any] | None:
        """A stage's stored scalars, or None if it is not from this package's state.

        `record` has the stage's fields, and is None if the stage has none.
        """
        candidates = self.records if record is None else [record.preset or record]
        own_records, scalars = [x for x in candidates if x.is_own], {}
        for name in sorted(stage.scalars) if own_records else ():
            owner = next((x for x in own_records if x.packed_scalars or name in x.fields), None)
            if owner is None:
                raise_mismatch(
                    f"{type(stage.values).__name__} needs the scalar {name}, which "
                    f"{(record or self).node.name} lacks."
                )
            packed = owner.packed_scalars
            scalars[name] = packed.pop(0) if packed else owner.fields.pop(name).get_scalar()
        return scalars if own_records else None

    def raise_missing(self, state: Any, names: list[str], hint: str = "") -> NoReturn:
        unread = [field.name for record in self.records for field in record.fields.values()]
        raise_mismatch(
            f"{type(state).__name__} needs {', '.join(names) or 'an array'}, but {self.node.name} "
            f"has no matching state. Its unread fields are: {', '.join(unread) or 'none'}.{hint}"
        )

    def check_exhausted(self) -> None:
        """Raise if the optimizer left a part of the source unread."""
        for record in self.records:
            for field in record.fields.values():
                raise_mismatch(f"{field.name} has no counterpart in the optimizer's state.")
            if record.packed_scalars and record is not self.preset:
                raise_mismatch(
                    f"{record.node['scalars'].name} has {len(record.packed_scalars)} more than "
                    "the optimizer's stages have."
                )

    def _list_counts(self, name: str) -> list[SourceNode]:
        return [counter[name] for counter in self._counters if name in counter.fields]

    def _read_node(self, node: SourceNode, preset: Record | None, is_last: bool = False) -> None:
        if not node.arrays:
            return
        if is_chain(node.children):
            last_index = max(map(int, node.children))
            for index, child in node.children.items():
                self._read_node(child, preset, int(index) == last_index > 0)
        elif node.has_only_fields(*MasterWeightsState._fields):  # Also at_lookahead and masked.
            self._read_node(node["inner_state"], preset, is_last)
        elif {"count", "hyperparams"} <= node.children.keys():
            self.injections.append(node)
            self.has_injection = True
            self._read_node(node["inner_state"], preset, is_last)
        elif () in node["scalars"].arrays and node.has_only_fields(*PresetState._fields):
            self.records.append(records.read_preset_record(node))
            self._read_node(node["stages"], self.records[-1])
        elif preset is not None:
            self.records.append(records.read_values_record(node, preset))
            self._read_node(node["inner_state"], preset)
        elif "counter" in node.fields and node.has_only_fields(*StageState._fields):
            self.records.append(records.read_stage_record(node))
            self._read_node(node["values"]["inner_state"], None)
        else:
            self.records.append(records.read_optax_record(node, is_last, self.records))
