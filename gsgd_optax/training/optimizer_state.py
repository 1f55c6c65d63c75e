"""The optimizer's part of a run: creating or adopting its state, and calling `update`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.precision.master_weights import MasterWeightsState
from gsgd_optax.training import fingerprint, parameters
from gsgd_optax.wrappers.accessors import get_learning_rate
from gsgd_optax.wrappers.state_tree import iterate_states


def compute_updates(
    optimizer: Any, grads: Tree, opt_state: Any, weights: Tree, loss: Any, compute_loss: Any
) -> tuple[Tree, Any]:
    """Call `optimizer.update` with every extra argument that an optimizer may need."""

    # optax's line searches reject any extra argument that value_fn does not take.
    def value_fn(point: Tree, grad_point: Tree = None) -> jax.Array:
        return compute_loss(point)

    extra = {"value": loss, "grad": grads, "grad_point": weights, "value_fn": value_fn}
    return optimizer.update(grads, opt_state, weights, **extra)


def label_updates(optimizer: Any, weights: Tree, state_label: str) -> Tree:
    """Return a hash of the expression for each leaf's update, without the values of constants."""

    def compute_probe_loss(point: Tree) -> Any:
        return sum(jnp.sum(abs(x)) for x in jax.tree.leaves(trees.get_weights(point)))

    def update(weights: Tree, grads: Tree, opt_state: Any) -> Tree:
        loss = compute_probe_loss(weights)
        return compute_updates(optimizer, grads, opt_state, weights, loss, compute_probe_loss)[0]

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights)
        arguments = shapes, shapes, jax.eval_shape(lambda w: optimizer.init(w), shapes)
        jaxpr, updates = jax.make_jaxpr(update, return_shape=True)(*arguments)
    input_labels = [
        label
        for label, tree in zip(("weight", "gradient", state_label), arguments, strict=True)
        for _ in jax.tree.leaves(tree)
    ]
    labels = fingerprint.label_outputs(jaxpr, input_labels, uses_constants=False)
    return jax.tree.unflatten(jax.tree.structure(updates), labels)


def remove_frozen_remainders(optimizer: Any, weights: Tree, opt_state: Any) -> Any:
    """Drop the master-weight remainder of each leaf whose update is constant, as if frozen."""
    if not isinstance(opt_state, MasterWeightsState):
        return opt_state
    labels = trees.index_by_path(label_updates(optimizer, _widen_types(weights), "state"))
    remainder = jax.tree.map_with_path(
        lambda keys, x: None if labels.get(trees.get_path(keys)) == fingerprint.CONSTANT else x,
        opt_state.remainder,
    )
    return opt_state._replace(remainder=remainder)


def adopt_state(opt_state: Any, initial: Any, name: str = "opt_state") -> Any:
    """Return the arrays of a user's `opt_state` in the structure of `initial`."""
    is_wrapped = isinstance(initial, MasterWeightsState)
    if is_wrapped and not isinstance(opt_state, MasterWeightsState):
        inner_state = adopt_state(opt_state, initial.inner_state, name)
        return initial._replace(inner_state=inner_state)
    passed, expected = trees.index_by_path(opt_state), trees.index_by_path(initial)
    if is_wrapped:  # The remainders of frozen leaves are not needed.
        passed = {p: x for p, x in passed.items() if p in expected or p[0] != "remainder"}

    def describe_arrays(arrays: dict[trees.Path, Any]) -> dict[str, str]:
        return {trees.format_path(path): _describe_type(x) for path, x in arrays.items()}

    if describe_arrays(passed) != describe_arrays(expected):
        differences = trees.describe_differences(describe_arrays(passed), describe_arrays(expected))
        raise ValueError(
            f"{name} is not a state of this optimizer for the trainable params. Passed against "
            f"expected: {differences}. Convert another optimizer's state with gx.import_state."
        )

    def adopt_leaf(keys: Any, x: jax.Array) -> jax.Array:
        array = parameters.convert_to_device_array(name, passed[trees.get_path(keys)])
        return array if array.dtype == x.dtype else array.astype(x.dtype)

    return jax.tree.map_with_path(adopt_leaf, initial)


def find_learning_rate(opt_state: Any) -> jax.Array | None:
    """Return the last learning rate, if the state records exactly one."""
    learning_rate = get_learning_rate(opt_state)
    if learning_rate is not None:
        return learning_rate
    injected = [
        value
        for path, value in trees.index_by_path(opt_state).items()
        if path[-2:] == ("hyperparams", "learning_rate") and value.shape == ()
    ]
    return injected[0] if len(injected) == 1 else None


def _has_state(predicate: Callable[[Any], bool], opt_state: Any) -> bool:
    return any(predicate(node.state) for node in iterate_states(opt_state))


def _is_skipping_state(state: Any) -> bool:
    has_skip_rule = isinstance(state, optax.MultiStepsState) and bool(state.skip_state)
    return has_skip_rule or isinstance(state, optax.ApplyIfFiniteState)


skips_nonfinite_steps = functools.partial(_has_state, _is_skipping_state)
zeroes_nan_gradients = functools.partial(_has_state, lambda s: isinstance(s, optax.ZeroNansState))


def _widen_types(weights: Tree) -> Tree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, trees.get_working_dtype(x)), weights
    )


def _describe_type(x: Any) -> str:
    """The shape, and the dtype unless it is a float, whose width may differ."""
    return f"{'float' if trees.is_float(x) else jax.typeof(x).dtype}{list(jnp.shape(x))}"
