"""Walking the optimizer's initial state, and matching each transform with its record."""

from typing import Any

import jax
import optax

from gsgd_optax.core.composition import PresetState, pack_state, unpack_state
from gsgd_optax.core.state import StageState
from gsgd_optax.core.trees import Tree
from gsgd_optax.precision.master_weights import MasterWeightsState
from gsgd_optax.state_import import stage_fields
from gsgd_optax.state_import.arrays import has_arrays, import_arrays
from gsgd_optax.state_import.injection import INJECTION_TYPES, import_hyperparams
from gsgd_optax.state_import.optax_records import MUON_LABELS
from gsgd_optax.state_import.records import Record
from gsgd_optax.state_import.scope import Scope
from gsgd_optax.state_import.source_tree import (
    SourceNode,
    flatten_one_level,
    get_type_name,
    is_chain,
    raise_mismatch,
)

_MUON_HINT = (
    " optax gives Muon every 2-D weight and no other, whereas gx.muon infers roles and gives "
    "embeddings and heads to Adam. Pass muon_weight_dimension_numbers or roles that select the "
    "source's matrices."
)


def contains_stages(tree: Tree) -> bool:
    """Whether a state has a part of this package's, whose layout may differ from the source's."""
    types = StageState, PresetState, MasterWeightsState
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, types))
    return any(isinstance(node, types) for node in nodes)


def import_scope(target: Any, scope: Scope, params: Tree) -> Any:
    """`target` with the values of `scope`, all of which it must use, except remainders."""
    imported = _Matcher(scope, params).import_node(target)
    scope.check_exhausted()
    return imported


class _Matcher:
    def __init__(self, scope: Scope, params: Tree) -> None:
        self.scope, self.params = scope, params

    def import_node(self, target: Any) -> Any:
        if isinstance(target, PresetState):
            return pack_state(self.import_node(unpack_state(target)))
        if isinstance(target, StageState):
            return self._import_stage(target)
        if isinstance(target, MasterWeightsState):
            return target._replace(inner_state=self.import_node(target.inner_state))
        if isinstance(target, INJECTION_TYPES):
            target = import_hyperparams(target, self.scope)
            return target._replace(inner_state=self.import_node(target.inner_state))
        if not jax.tree.leaves(target):
            return target
        children, structure = flatten_one_level(target)
        keys_with_leaves = [key for key, x in children.items() if jax.tree.leaves(x)]
        if is_chain(children) or keys_with_leaves == ["inner_state"]:  # Such as optax.masked.
            return structure.unflatten([self.import_node(child) for child in children.values()])
        return self._import_other_transform(target)

    def _import_field(self, target: Any, source: SourceNode, **options: Any) -> Any:
        if not contains_stages(target):
            return import_arrays(target, source)
        scope = Scope(source, self.scope.step_count, **options)
        return import_scope(target, scope, self.params)

    def _import_stage(self, stage: StageState) -> StageState:
        values, fields = stage.values, stage_fields.get_fields(stage.values)
        record = stage_fields.find_record(values, list(fields), self.scope) if fields else None
        if record is not None:
            record.is_read = True
            fields = {
                name: self._import_field(x, stage_fields.take_field(name, values, record))
                for name, x in fields.items()
            }
            values = stage_fields.replace_fields(values, fields)
        stage = stage._replace(values=values)
        scalars = stage_fields.import_scalars(stage, record, self.scope)
        if "inner_state" in values._fields:
            values = values._replace(inner_state=self.import_node(values.inner_state))
        rounding_nodes = [x.rounding_count for x in self.scope.records if x.rounding_count]
        rounding_count = rounding_nodes[0].get_scalar() if rounding_nodes else None
        stage, count = stage._replace(values=values), self.scope.count or 0
        return stage_fields.build_stage(stage, scalars, count, rounding_count)

    def _import_other_transform(self, target: Any) -> Any:
        """Copy a state that is not a stage's, with a scope for each optimizer inside it."""
        children, structure = flatten_one_level(target)
        record = self._find_other_record(target, children)
        source = SourceNode(self.scope.node.path) if record is None else record.node
        if record is not None:
            record.is_read = True
            record.fields.clear()
        if not contains_stages(target):
            return import_arrays(target, source)
        options = self._get_inner_options(target, record)
        if isinstance(target, optax.PartitionState):
            groups = self._import_groups(target.inner_states, source["inner_states"], options)
            return target._replace(inner_states=groups)
        fields = [self._import_field(x, source[key], **options) for key, x in children.items()]
        return structure.unflatten(fields)

    def _find_other_record(self, target: Any, children: dict[str, Any]) -> Record | None:
        required = {key for key, x in children.items() if has_arrays(x) and not contains_stages(x)}
        for record in self.scope.records:
            type_names = {record.node.type_name, get_type_name(target)} - {None}
            has_same_fields = required <= record.node.fields.keys() <= children.keys()
            is_same_array = not children and record.node.arrays.keys() == {()}
            is_available = not record.is_stage and not record.is_read and len(type_names) < 2
            if is_available and (has_same_fields or is_same_array):
                return record
        if required or not children:
            raise_mismatch(
                f"{type(target).__name__} needs {', '.join(sorted(required)) or 'an array'}, but "
                f"{self.scope.node.name} has no matching state. {self.scope.describe_fields()}"
            )
        return None

    def _get_inner_options(self, target: Any, record: Record | None) -> dict[str, Any]:
        options: dict[str, Any] = {"has_injection": self.scope.has_injection}
        options["preset"] = self._get_current_preset() if record is None else record.preset
        if isinstance(target, optax.MultiStepsState) and record is not None:
            options["default_count"] = record.node["gradient_step"].get_scalar()
        elif isinstance(target, optax.PartitionState | dict):  # A dict is a named_chain's.
            options["default_count"] = self.scope.count
        return options

    def _get_current_preset(self) -> Record | None:
        return next((record for record in self.scope.records if record.packed_scalars), None)

    def _import_groups(self, groups: Any, source: SourceNode, options: dict[str, Any]) -> Any:
        targets, structure = flatten_one_level(groups)
        is_muon = targets.keys() == MUON_LABELS.keys() and "muon" in source.children
        labels = {label: MUON_LABELS[label] if is_muon else label for label in targets}
        for label in source.fields.keys() - labels.values():
            raise_mismatch(f"{source[label].name} is not among the labels {sorted(targets)}.")
        try:
            imported = [
                self._import_field(x, source[labels[k]], **options) for k, x in targets.items()
            ]
        except ValueError as error:
            if not is_muon:
                raise
            raise ValueError(f"{error}{_MUON_HINT}") from None
        return structure.unflatten(imported)
