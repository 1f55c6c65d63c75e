"""Turning a function of one stack of matrices into a stage."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.builders.accessor import StateAccessor
from gsgd_optax.builders.stage import StackableStage, make_stage, make_stateless_stage
from gsgd_optax.core import sharding, trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.core.update_context import DeferredTerm, UpdateContext
from gsgd_optax.core.validation import ScalarOrSchedule, Transformation
from gsgd_optax.matrix.param_role import KINDS
from gsgd_optax.matrix.stack_layout import StackLayout

_INPUTS = ("g", "v", "m", "params", "count")


class MatrixStage(StackableStage):
    """A stage from `make_matrix_stage`. Its `init` takes the weights as leaves, in any layout."""


class MatrixState(NamedTuple):
    stacks: Any  # The stage's own state for each stack.
    layout: Any = None


@dataclasses.dataclass(frozen=True)
class _StackedDirection(DeferredTerm):
    """The direction between matrix stages. It is unstacked when another stage reads it."""

    value: Tree
    layout: StackLayout

    def resolve_term(self, context: UpdateContext) -> Tree:
        with sharding.use_auto_axes(context.g):
            layout = dataclasses.replace(self.layout, plans=StackLayout.from_context(context).plans)
            value = layout.convert_term(self.value, self.layout)
        return sharding.cast_to_mesh_of(value, context.g)


def make_layout_stage(
    name: str,
    update: Callable[..., UpdateContext],
    state_spec: Any = None,
    *,
    kinds: Sequence[str],
    roles: Any = None,
    dtype: Any = None,
) -> Transformation:
    r"""Make a stage that handles all its stacks at once, as `eigenbasis` does.

    It runs with every mesh axis automatic, so that XLA partitions its work on each stack.

    Args:
        name: The stage's name in error messages.
        update: `update(context, layout, state) -> context`, with the `StackLayout` of `kinds`. It
            may write $m$ or the direction.
        state_spec: A NamedTuple of functions from that layout to each field. Its field `layout` is
            filled here. With None, `state` is None.
        kinds, roles, dtype: As in `make_matrix_stage`.

    Examples:
        >>> def update(context, layout, state):
        ...     print(layout.convert_term(context.g, layout.from_context(context)).stacks[0].shape)
        ...     return context
        >>> stage = gx.extend.make_layout_stage("show", update, kinds=["matrix"])
        >>> _ = stage.update([jnp.ones((2, 3))] * 4, ())
        (4, 2, 3)
    """
    if not set(kinds) <= set(KINDS):
        raise ValueError(f"kinds must be a list of names from {KINDS}, got {kinds!r}")

    def update_in_layout(context: UpdateContext, state: StateAccessor | None = None) -> Any:
        layout = StackLayout.from_context(context).with_stacks(kinds, roles, dtype)
        if state is not None:
            _check_layout(name, layout.encode_stacks(), state.values.layout)
        return update(context, layout, state)

    if state_spec is None:
        stage = make_stateless_stage(name, update_in_layout)
    else:
        spec = jax.tree.map(
            lambda init: lambda weights: init(StackLayout(weights).with_stacks(kinds, roles)),
            state_spec._replace(layout=StackLayout.encode_stacks),
        )
        stage = make_stage(name, update_in_layout, spec)
    start_step = make_stateless_stage(name, lambda context: context)

    def update_on_auto_axes(grads: Any, state: Any, params: Tree = None, **extra: Any) -> Any:
        context = start_step.update(grads, (), params, **extra)[0]
        sharding.require_whole_arrays(name, context.g)
        terms = {term: getattr(context, term) for term in ("g", "params", "v", "w", "m")}
        with sharding.use_auto_axes(context.g):
            cast_terms = trees.cast_to_context_mesh(terms | {"direction": context.direction})
            cast_context = dataclasses.replace(context, **cast_terms)
            output, new_state = stage.update(
                cast_context, trees.cast_to_context_mesh(state), params, **extra
            )
        terms["m"] = None if output.m is None else sharding.cast_to_mesh_of(output.m, context.g)
        return dataclasses.replace(output, **terms), sharding.cast_to_mesh_of(new_state, state)

    return Transformation(stage.init, update_on_auto_axes)


def make_matrix_stage(
    name: str,
    update: Callable[..., tuple[jax.Array, Any]],
    init: Callable[[jax.Array], Any] | None = None,
    *,
    inputs: Sequence[str] = (),
    hyperparameters: Mapping[str, ScalarOrSchedule] | None = None,
    kinds: Sequence[str] = ("matrix",),
    roles: Any = None,
    dtype: Any = None,
) -> Transformation:
    r"""Make a direction transform $D \leftarrow T(D)$ from a function of one stack of matrices.

    A stack has the shape (count, fan-in, fan-out), and its matrices must not affect each other.

    Args:
        name: The stage's name in error messages.
        update: `update(d, state, **keywords) -> (d, state)` for the stack `d` of the direction.
        init: A function from a stack of weights to its state: any tree of arrays whose first axis
            is the stack's. Without it the stage has no state, no `"count"` and no schedules.
        inputs: Further keywords of `update`: the stacks `"g"`, `"v"`, `"m"` and `"params"`, and
            `"count"`, the step $k$.
        hyperparameters: Numbers or schedules, whose values at this step are keywords of `update`.
        kinds: The roles to transform. Other leaves pass through.
        roles: Overrides of the inferred roles, as in `describe_params`.
        dtype: A GPU or TPU rounds large float32 matrices to this dtype while it stacks, sends and
            unstacks them. `update` still receives float32.

    Examples:
        >>> def normalize(d, state):
        ...     return d / jnp.linalg.norm(d, axis=(1, 2), keepdims=True), state
        >>> opt = optax.chain(gx.extend.make_matrix_stage("unit", normalize), gx.lr_schedule(1.0))
        >>> grad = jnp.array([[3.0, 4.0]])
        >>> print(opt.update(grad, opt.init(grad))[0])
        [[-0.6 -0.8]]
    """
    hyperparameters = hyperparameters or {}
    if not set(inputs) <= set(_INPUTS):
        raise ValueError(f"inputs must be a list of names from {_INPUTS}, got {inputs!r}")
    if init is None and ("count" in inputs or any(map(callable, hyperparameters.values()))):
        raise ValueError(f"{name} needs the step count, which is state: pass init=lambda _: ().")

    def update_stage(context: UpdateContext, own: StackLayout, state: Any) -> UpdateContext:
        source, old = own.from_context(context), context.direction
        if not isinstance(old, _StackedDirection):
            old = _StackedDirection(context.get_direction(), source)
        layout = own.merge_stacks(
            old.layout
        )  # The stacks that earlier stages left stay as they are.
        scalars = {
            key: trees.cast_constant(x, context.g) if state is None else state.get_hyperparameter(x)
            for key, x in hyperparameters.items()
        }
        terms, unrounded = {}, dataclasses.replace(own, dtype=None).merge_stacks(source)
        for term in inputs:
            if state is not None and term == "count":
                scalars[term] = state.count
            else:
                value = context.g if term == "g" else context.require(term)
                term_layout = StackLayout(source.weights) if term == "params" else source
                terms[term] = unrounded.convert_term(value, term_layout).stacks
        states = list(state["stacks"]) if state and own.plans else [None] * len(own.plans or ())

        def update_stack(index: int, d: jax.Array) -> jax.Array:
            if index >= len(states):
                return d
            keywords = {term: x[index] for term, x in terms.items()} | scalars

            def call_update(old: Tree) -> tuple[jax.Array, Tree]:
                output = update(d, old, **keywords)
                _check_shapes(name, output, (d, old))
                return output

            new_d, states[index] = own.update_state(index, call_update, states[index])
            return trees.cast(new_d, d.dtype)

        direction = layout.map_stacks(update_stack, layout.convert_term(old.value, old.layout))
        if state is not None and own.plans:
            state.set_value("stacks", tuple(states))
        return context.write_direction(_StackedDirection(direction, layout))

    spec = init and MatrixState(lambda layout: layout.init_states(init))
    options = {"kinds": kinds, "roles": roles, "dtype": dtype}
    return MatrixStage(*make_layout_stage(name, update_stage, spec, **options))


def _check_layout(name: str, *fields: Any) -> None:
    expected, found = (set(x) if isinstance(x, Mapping) else set() for x in fields)
    if expected != found:
        raise ValueError(
            f"The state of {name} was made for other params or roles, as at "
            f"{min(expected ^ found)}. Call init and update with the same params, or convert the "
            "state with gx.import_state."
        )


def _check_shapes(name: str, output: Tree, expected: Tree) -> None:
    shapes, expected_shapes = (jax.tree.map(jnp.shape, tree) for tree in (output, expected))
    if shapes != expected_shapes:
        raise ValueError(
            f"The update of {name} must return a stack and a state of the shapes that it received, "
            f"{expected_shapes}, got {shapes}."
        )
