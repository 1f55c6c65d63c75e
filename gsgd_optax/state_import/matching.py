"""Walking the target, and filling each transform's state from its record in the source."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax

from gsgd_optax.core.composition import PresetState, pack_state, unpack_state
from gsgd_optax.core.state import StageState
from gsgd_optax.core.trees import Tree
from gsgd_optax.precision.master_weights import MasterWeightsState
from gsgd_optax.state_import.arrays import has_arrays, import_arrays
from gsgd_optax.state_import.derived_scalars import derive_scalars
from gsgd_optax.state_import.records import MUON_LABELS, Record
from gsgd_optax.state_import.scope import Scope
from gsgd_optax.state_import.source_tree import (
    SourceNode,
    flatten_one_level,
    is_chain,
    raise_mismatch,
)
from gsgd_optax.state_import.target_tree import get_fields, replace_fields, replace_scalars

INJECTION_TYPES = (optax.InjectStatefulHyperparamsState, optax.InjectHyperparamsState)
_MUON_HINT = (
    " optax gives Muon every 2-D weight and no other, whereas gx.muon infers roles and gives "
    "embeddings and heads to Adam. Pass muon_weight_dimension_numbers or roles that select the "
    "source's matrices."
)


def import_scope(target: Any, scope: Scope) -> Any:
    """`target` with the values of `scope`, all of which it must use, except remainders."""
    imported = _import_node(target, scope)
    scope.check_exhausted()
    return imported


def _contains_stages(tree: Tree) -> bool:
    """Whether a state has a part of this package's, whose layout may differ from the source's."""
    types = StageState, PresetState, MasterWeightsState
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, types))
    return any(isinstance(node, types) for node in nodes)


def _import_node(target: Any, scope: Scope) -> Any:
    if isinstance(target, PresetState):
        return pack_state(_import_node(unpack_state(target), scope))
    if isinstance(target, StageState):
        return _import_stage(target, scope)
    if isinstance(target, INJECTION_TYPES):
        target = _import_hyperparams(target, scope)
    if isinstance(target, (MasterWeightsState, *INJECTION_TYPES)):
        return target._replace(inner_state=_import_node(target.inner_state, scope))
    if not jax.tree.leaves(target):
        return target
    children, structure = flatten_one_level(target)
    keys_with_leaves = [key for key, x in children.items() if jax.tree.leaves(x)]
    if is_chain(children) or keys_with_leaves == ["inner_state"]:  # Such as optax.masked.
        return structure.unflatten([_import_node(x, scope) for x in children.values()])
    return _import_other_transform(target, scope)


def _import_field(target: Any, source: SourceNode, scope: Scope, **scope_changes: Any) -> Any:
    """A field of arrays, or one with the state of an inner optimizer, which is a new scope."""
    if not _contains_stages(target):
        return import_arrays(target, source)
    return import_scope(target, dataclasses.replace(scope, node=source, **scope_changes))


def _import_stage(stage: StageState, scope: Scope) -> StageState:
    fields = get_fields(stage)
    record = scope.find_stage_record(stage.values, list(fields)) if fields else None
    scalars = scope.pop_scalars(stage, record)  # A preset stores them before the inner stages'.
    if record is not None:
        for name, field in fields.items():
            fields[name] = _import_field(field, record.pop_field(name), scope, preset=record.preset)
    if "inner_state" in stage.values._fields:
        fields["inner_state"] = _import_node(stage.values.inner_state, scope)
    stage, count = replace_fields(stage, fields), scope.count or 0
    if scalars is None and record is None:
        scalars = derive_scalars(stage, count, is_injected=False)
    elif scalars is None:
        scalars = derive_scalars(stage, scope.count, scope.has_injection)
    return replace_scalars(stage, scalars, count, scope.rounding_count)


def _import_hyperparams(target: Any, scope: Scope) -> Any:
    """Those that both sides inject are the source's. The others are the optimizer's."""
    shared = [x for x in scope.injections if x["hyperparams"].fields.keys() & target.hyperparams]
    source = shared[0] if shared else SourceNode(scope.node.path)
    scope.injections = [x for x in scope.injections if x is not source]
    is_count_stored = shared and scope.step_count is None
    count = np.int32(source["count"].get_scalar() if is_count_stored else scope.count or 0)
    stored = source["hyperparams"].fields
    hyperparams = {
        name: import_arrays(x, stored[name]) if name in stored else x
        for name, x in target.hyperparams.items()
    }
    target = target._replace(count=count, hyperparams=hyperparams)
    if isinstance(target, optax.InjectHyperparamsState):
        return target

    def import_schedule_state(name: str, state: Any) -> Any:
        node = source["hyperparams_states"][name]
        if getattr(state, "_fields", None) == ("count",) and not (is_count_stored and node.arrays):
            return state._replace(count=count)
        return import_arrays(state, node)

    states = {name: import_schedule_state(name, x) for name, x in target.hyperparams_states.items()}
    return target._replace(hyperparams_states=states)


def _import_other_transform(target: Any, scope: Scope) -> Any:
    """Copy a state that is not a stage's, with a scope for each optimizer inside it."""
    children, structure = flatten_one_level(target)
    record = _pop_other_record(target, children, scope)
    if not _contains_stages(target):
        return import_arrays(target, record.node)
    changes: dict[str, Any] = {"preset": record.preset, "default_count": None}
    if isinstance(target, optax.MultiStepsState):
        changes["default_count"] = record.node["gradient_step"].get_scalar()
    elif isinstance(target, optax.PartitionState | dict):  # A dict is a named_chain's.
        changes["default_count"] = scope.count
    if isinstance(target, optax.PartitionState):
        groups = _import_groups(target.inner_states, record.node["inner_states"], scope, changes)
        return target._replace(inner_states=groups)
    fields = [_import_field(x, record.node[key], scope, **changes) for key, x in children.items()]
    return structure.unflatten(fields)


def _pop_other_record(target: Any, children: dict[str, Any], scope: Scope) -> Record:
    """The first unread record with the fields of `target`, or an empty one if it needs none."""
    required = {key for key, x in children.items() if has_arrays(x) and not _contains_stages(x)}
    type_name = type(target).__name__ if hasattr(target, "_fields") else None
    for record in scope.records:
        is_stage = record.is_own and record.preset is None
        has_same_type = type_name is None or record.node.type_name in (type_name, None)
        has_same_fields = required <= record.node.fields.keys() <= children.keys()
        is_same_array = not children and record.node.arrays.keys() == {()}
        is_available = not is_stage and not record.is_read and has_same_type
        if is_available and (has_same_fields or is_same_array):
            record.is_read, record.fields = True, {}
            return record
    if required or not children:
        scope.raise_missing(target, sorted(required))
    preset = next((record for record in scope.records if record.packed_scalars), None)
    return Record(SourceNode(scope.node.path), {}, preset=preset)


def _import_groups(groups: Any, source: SourceNode, scope: Scope, changes: dict[str, Any]) -> Any:
    """The states of a partition's groups, matched by label."""
    targets, structure = flatten_one_level(groups)
    is_optax_muon = targets.keys() == MUON_LABELS.keys() and "muon" in source.children
    labels = MUON_LABELS if is_optax_muon else {label: label for label in targets}
    for label in source.fields.keys() - labels.values():
        raise_mismatch(f"{source[label].name} is not among the labels {sorted(targets)}.")
    try:
        states = [_import_field(x, source[labels[k]], scope, **changes) for k, x in targets.items()]
    except ValueError as error:
        if not is_optax_muon:
            raise
        raise ValueError(f"{error}{_MUON_HINT}") from None
    return structure.unflatten(states)
