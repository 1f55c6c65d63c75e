"""The optimizer's part of a run: creating, adopting and inspecting its state, and `update`."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.precision.master_weights import MasterWeightsState, master_weights
from gsgd_optax.training import parameters, sharding
from gsgd_optax.wrappers.accessors import eval_params, get_learning_rate
from gsgd_optax.wrappers.convergence import rejects_nonfinite_steps
from gsgd_optax.wrappers.state_tree import find_unique_state, iterate_states


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class OptimizerTraits:
    """All that training needs to know about an optimizer beyond optax's interface."""

    has_eval_point: bool  # `eval_params` differs from the weights.
    averages_weights: bool  # That point may be many steps away from them.
    skips_nonfinite_steps: bool
    rejects_nonfinite_steps: bool  # It returns to its best point after a non-finite loss.
    zeroes_nan_gradients: bool

    @property
    def tolerates_nonfinite_loss(self) -> bool:
        return self.skips_nonfinite_steps or self.rejects_nonfinite_steps


@jax.jit
def _find_traits(weights: Tree, opt_state: Any) -> OptimizerTraits:
    """optax has no interface for these traits, so its wrappers are recognized by their state."""
    states = [node.values for node in iterate_states(opt_state)]

    def has_state(state_type: type) -> bool:
        return any(isinstance(x, state_type) for x in states)

    pairs = zip(*map(jax.tree.leaves, (eval_params(weights, opt_state), weights)), strict=True)
    return OptimizerTraits(
        has_eval_point=any(point is not weight for point, weight in pairs),
        averages_weights=has_state(optax.contrib.ScheduleFreeState)
        or any(hasattr(x, "get_eval_params") for x in states),
        skips_nonfinite_steps=has_state(optax.ApplyIfFiniteState)
        or any(isinstance(x, optax.MultiStepsState) and x.skip_state for x in states),
        rejects_nonfinite_steps=rejects_nonfinite_steps(opt_state),
        zeroes_nan_gradients=has_state(optax.ZeroNansState),
    )


def get_traits(weights: Tree, opt_state: Any) -> OptimizerTraits:
    """Raises if the optimizer has no iterate to evaluate."""
    return _find_traits.eval_shape(weights, opt_state)


def compute_updates(
    optimizer: Any, grads: Tree, opt_state: Any, weights: Tree, loss: Any, compute_loss: Callable
) -> tuple[Tree, Any]:
    """Call `optimizer.update` with those of optax's extra arguments that it accepts."""

    # optax's line searches reject any extra argument that value_fn does not take.
    def value_fn(
        point: Tree, grad_point: Any = None, obj_fn: Any = None, grad_fn: Any = None
    ) -> Any:
        return compute_loss(point)

    def grad_fn(point: Tree, _: Any = None) -> Tree:
        return optax.tree.conj(jax.grad(compute_loss)(point))

    extra = {"value": loss, "grad": grads, "grad_point": weights}
    extra |= {"value_fn": value_fn, "obj_fn": value_fn, "grad_fn": grad_fn}
    while True:  # A chain hides the signatures of its transforms, so only a call shows them.
        try:
            return master_weights(optimizer).update(grads, opt_state, weights, **extra)
        except TypeError as error:
            rejected = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if rejected is None or rejected[1] not in extra:
                raise
            del extra[rejected[1]]


def compute_probe_updates(optimizer: Any, weights: Tree, grads: Tree, opt_state: Any) -> Tree:
    """Return the updates for a placeholder loss, so that an optimizer can be traced by itself."""

    def compute_loss(point: Tree) -> Any:
        return sum(jnp.sum(abs(x)) for x in jax.tree.leaves(trees.get_weights(point)))

    loss = compute_loss(weights)
    return compute_updates(optimizer, grads, opt_state, weights, loss, compute_loss)[0]


def init_state(optimizer: Any, weights: Tree) -> Any:
    """Return a strongly typed state, with no master weight for a leaf that is never updated."""
    opt_state = master_weights(optimizer).init(weights)
    if isinstance(opt_state, MasterWeightsState):
        frozen_paths = _find_frozen_paths(optimizer, weights)
        remainder = jax.tree.map_with_path(
            lambda keys, x: None if trees.get_path(keys) in frozen_paths else x, opt_state.remainder
        )
        opt_state = opt_state._replace(remainder=remainder)
    return jax.tree.map(lambda x: trees.cast(x, jnp.asarray(x).dtype), opt_state)


def _find_frozen_paths(optimizer: Any, weights: Tree) -> set[trees.Path]:
    """Return the leaves whose update depends on no input, as under `optax.set_to_zero`."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        types = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, trees.get_working_dtype(x)), weights
        )
        closed, updates = jax.make_jaxpr(compute_probe_updates, 0, return_shape=True)(
            optimizer, types, types, jax.eval_shape(lambda w: optimizer.init(w), types)
        )
    dependent = set(map(id, closed.jaxpr.invars))
    for equation in closed.jaxpr.eqns:
        if not dependent.isdisjoint(map(id, equation.invars)):
            dependent.update(map(id, equation.outvars))
    outputs = zip(trees.index_by_path(updates), closed.jaxpr.outvars, strict=True)
    return {path for path, variable in outputs if id(variable) not in dependent}


def adopt_state(opt_state: Any, initial: Any, mesh: Mesh | None, name: str = "opt_state") -> Any:
    """Return the arrays of a user's `opt_state` with the structure and sharding of `initial`."""
    is_wrapped = isinstance(initial, MasterWeightsState)
    if is_wrapped and not isinstance(opt_state, MasterWeightsState):
        return initial._replace(inner_state=adopt_state(opt_state, initial.inner_state, mesh, name))
    passed, expected = trees.index_by_path(opt_state), trees.index_by_path(initial)
    if is_wrapped:  # The remainders of frozen leaves are not needed.
        passed = {p: x for p, x in passed.items() if p in expected or p[0] != "remainder"}

    def describe_arrays(arrays: dict[trees.Path, Any]) -> dict[str, str]:
        return {
            trees.format_path(path): f"{'float' if trees.is_float(x) else jax.typeof(x).dtype}"
            f"{list(jnp.shape(x))}"
            for path, x in arrays.items()
        }

    if differences := trees.describe_differences(*map(describe_arrays, (passed, expected))):
        raise ValueError(
            f"{name} is not a state of this optimizer for the trainable params. Passed against "
            f"expected: {differences}. Convert another optimizer's state with gx.import_state."
        )

    def adopt_leaf(keys: Any, x: jax.Array) -> jax.Array:
        array = parameters.convert_to_device_array(name, passed[trees.get_path(keys)])
        return array if array.dtype == x.dtype else array.astype(x.dtype)

    return sharding.put_like(mesh, jax.tree.map_with_path(adopt_leaf, initial), initial)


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


def count_pending_batches(opt_state: Any) -> Any:
    """Return how many gradients the optimizer has accumulated, or None if it accumulates none."""
    state = find_unique_state(opt_state, optax.MultiStepsState)
    return None if state is None else state.mini_step
