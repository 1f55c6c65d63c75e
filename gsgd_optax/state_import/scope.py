"""The transforms of a source that advance together, and so share one step count."""

import dataclasses
import functools

import numpy as np

from gsgd_optax.core.composition import PresetState
from gsgd_optax.core.state import StageState
from gsgd_optax.state_import.optax_records import read_optax_record
from gsgd_optax.state_import.records import Record
from gsgd_optax.state_import.source_tree import SourceNode, is_chain, raise_mismatch

MASTER_WEIGHTS_FIELDS = ("remainder", "inner_state", "rounding_count")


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
        self._count_nodes = [record.count for record in self.records if record.count]
        self._count_nodes += [injection["count"] for injection in self.injections]

    @functools.cached_property
    def count(self) -> int | None:
        """The number of steps taken, or None if the source does not store it."""
        if self.step_count is not None:
            return self.step_count
        counts = {int(node.get_scalar()): node.name for node in self._count_nodes}
        if len(counts) > 1:
            listed = ", ".join(f"{name} is {count}" for count, name in counts.items())
            raise_mismatch(f"{listed}, but the stages have one count. Choose it with step_count=.")
        return next(iter(counts), self.default_count)

    def describe_fields(self) -> str:
        names = [field.name for record in self.records for field in record.fields.values()]
        return f"Its unread fields are {', '.join(names)}." if names else "It has no unread field."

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

    def _read_node(self, node: SourceNode, preset: Record | None, is_last: bool = False) -> None:
        if not node.arrays:
            return
        if is_chain(node.children):
            indices = sorted(node.children, key=int)
            for index in indices:
                self._read_node(node[index], preset, index == indices[-1] != "0")
        elif node.has_only_fields(*MASTER_WEIGHTS_FIELDS):  # Also at_lookahead and optax.masked.
            self._read_node(node["inner_state"], preset, is_last)
        elif {"count", "hyperparams"} <= node.children.keys():
            self.injections.append(node)
            self.has_injection = True
            self._read_node(node["inner_state"], preset, is_last)
        elif () in node["scalars"].arrays and node.has_only_fields(*PresetState._fields):
            self.records.append(_read_preset(node))
            self._read_node(node["stages"], self.records[-1])
        elif preset is not None:
            self.records.append(_read_values(node, preset))
            self._read_node(node["inner_state"], preset)
        elif "counter" in node.fields and node.has_only_fields(*StageState._fields):
            self.records.append(_read_stage(node))
            self._read_node(node["values"]["inner_state"], None)
        else:
            self.records.append(read_optax_record(node, is_last, self.records))


def _read_preset(node: SourceNode) -> Record:
    counter = node["counter"]
    counter["count"].get_scalar()  # Raises if the state has a leading axis.
    packed = np.atleast_1d(np.asarray(node["scalars"].arrays[()]))
    scalars = [SourceNode(node["scalars"].path, array=x) for x in packed]
    rounding_count = counter.fields.get("rounding_count")
    return Record(node, {}, counter["count"], rounding_count, is_own=True, packed_scalars=scalars)


def _read_values(node: SourceNode, preset: Record | None) -> Record:
    fields = {"": node} if node.array is not None else node.fields
    fields.pop("inner_state", None)
    if "slot" in fields:
        slot = fields.pop("slot").fields
        fields |= {"last_step" if name == "trace" else name: x for name, x in slot.items()}
    return Record(node, fields, is_own=True, preset=preset)


def _read_stage(node: SourceNode) -> Record:
    record = _read_values(node["values"], None)
    record.fields |= node["scalars"].fields
    record.count = node["counter"]["count"]
    record.rounding_count = node["counter"].fields.get("rounding_count")
    return record
