"""Turning one line of the formula into an optax transformation."""

import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.builders.accessor import StateAccessor
from gsgd_optax.core import sharding, trees
from gsgd_optax.core.state import (
    MEAN_LOG_DECAY,
    Buffer,
    Counter,
    LeafArray,
    StageState,
    compute_log_decay,
)
from gsgd_optax.core.trees import Tree
from gsgd_optax.core.update_context import UpdateContext
from gsgd_optax.core.validation import ScalarOrSchedule, Transformation
from gsgd_optax.precision import storage


class StackableStage(optax.GradientTransformationExtraArgs):
    """A stage whose result is the same whether or not the matrices of its terms are stacked."""


def make_stage(
    name: str,
    update: Callable[[UpdateContext, StateAccessor], Any],
    state_spec: Any = None,
    *,
    state_dtype: Any = None,
    scalars: Mapping[str, float] | None = None,
    debias_decay: ScalarOrSchedule | None = None,
    is_elementwise: bool = False,
) -> Transformation:
    r"""Make a stage from its line of the formula and a declaration of its state.

    Args:
        name: The stage's name in error messages.
        update: `update(context, state) -> context`, with an `UpdateContext` and a `StateAccessor`.
        state_spec: A NamedTuple, whose type becomes the state's. Each field is a `Buffer`, a
            `LeafArray`, a function from the weights to any initial state, None, or a dict of those.
        state_dtype: `bfloat16` or `int8` to store the buffers compactly.
        scalars: The initial values of named real scalars. A preset stores all in one array.
        debias_decay: The $\gamma$ whose bias `state.debias` corrects.
        is_elementwise: Whether each element depends only on the same element of $g$, the terms and
            the buffers. `eigenbasis` then runs the stage on stacks of matrices, which is faster.

    Examples:
        >>> def update(context, state):
        ...     return context.write(m=state.debias(state.update_average("mu", 0.9, context.g)))
        >>> spec = gx.extend.FirstMomentState(mu=gx.extend.Buffer())
        >>> average = gx.extend.make_stage("average", update, spec, debias_decay=0.9)
        >>> opt = optax.chain(average, gx.lr_schedule(1.0))
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -3.000
    """
    spec = optax.EmptyState() if state_spec is None else state_spec
    if not hasattr(spec, "_asdict"):
        raise TypeError(
            f"state_spec must be a NamedTuple instance, such as MyState(mu=Buffer()), got {spec!r}"
        )
    state_dtype = storage.check_state_dtype(state_dtype)
    has_buffers = any(isinstance(field, Buffer) for field in jax.tree.leaves(spec))
    scalar_names = sorted([*(scalars or {}), *([] if debias_decay is None else [MEAN_LOG_DECAY])])

    def init_state(params: Tree) -> StageState:
        params = trees.materialize(params)
        weights = trees.get_weights(params)
        dtype = trees.get_scalar_dtype(weights)

        def copy_array(x: Any) -> jax.Array:
            return jnp.array(x, dtype if isinstance(x, float) else jnp.asarray(x).dtype)

        def init_field(field: Any) -> Tree:
            if isinstance(field, Buffer):
                where = field.where or (lambda _: True)
                selected = jax.tree.map(lambda x: x if where(x) else None, weights)
                return storage.fill(selected, field.initial, state_dtype, field.is_square)
            if isinstance(field, LeafArray):
                return jax.tree.map(copy_array, trees.strip_metadata(field.init(weights)))
            if isinstance(field, dict):
                return {key: init_field(value) for key, value in field.items()}
            return jax.tree.map(copy_array, field(weights) if callable(field) else field)

        is_rounded = has_buffers and storage.is_compact(state_dtype)
        counter = Counter(jnp.zeros([], jnp.int32), jnp.uint32(0) if is_rounded else None)
        initial_scalars = {key: jnp.array(x, dtype) for key, x in (scalars or {}).items()}
        if debias_decay is not None:
            initial_scalars[MEAN_LOG_DECAY] = compute_log_decay(debias_decay, counter.count, dtype)
        state = StageState(counter, initial_scalars, type(spec)(*map(init_field, spec)))
        return sharding.replicate_on_mesh(state, params)

    def update_state(grads: Any, state: Any, params: Tree = None, **extra: Any) -> tuple[Any, Any]:
        is_own_state = isinstance(state, StageState) and isinstance(state.values, type(spec))
        if not is_own_state or sorted(state.scalars) != scalar_names:
            raise ValueError(
                f"This state is not from this optimizer's init: {name} expects "
                f"{type(spec).__name__} with the scalars {scalar_names}, got "
                f"{type(getattr(state, 'values', state)).__name__}. Restore a checkpoint with "
                "optimizer.init(params) as its target, or convert it with gx.import_state."
            )
        stored = _find_first_buffer(spec, state.values)
        context = _enter_stage(name, grads, params, extra, stored)
        if stored is not None:
            _check_shapes(stored, context.g)
        accessor = StateAccessor(state, spec, context, debias_decay)
        return _exit_stage(name, update(context, accessor), context), accessor.build_state()

    return (StackableStage if is_elementwise else Transformation)(init_state, update_state)


def make_stateless_stage(
    name: str,
    update: Callable[[UpdateContext], Any],
    state: Any = None,
    *,
    is_elementwise: bool = False,
) -> Transformation:
    r"""Make a stage that needs neither state nor the step $k$, from `update(context) -> context`.

    `state` is an empty NamedTuple that marks the stage in the optimizer's state.
    `is_elementwise` is as in `make_stage`.

    Examples:
        >>> halve = gx.extend.make_stateless_stage("halve", lambda c: c.write(m=c.g / 2))
        >>> opt = optax.chain(halve, gx.lr_schedule(1.0))
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -1.5
    """

    def update_state(grads: Any, state: Any, params: Tree = None, **extra: Any) -> tuple[Any, Any]:
        context = _enter_stage(name, grads, params, extra, None)
        return _exit_stage(name, update(context), context), state

    stage_type = StackableStage if is_elementwise else Transformation
    return stage_type(lambda _: optax.EmptyState() if state is None else state, update_state)


def _enter_stage(name: str, grads: Any, params: Tree, extra: Any, stored: Tree) -> UpdateContext:
    context = grads
    if not isinstance(grads, UpdateContext):
        context = UpdateContext.from_gradients(grads, params, stored)
    return dataclasses.replace(
        context,
        stage_names=(*context.stage_names, name),
        extra_args=MappingProxyType(extra),
        read_terms=set(context.read_terms),  # The stage's own record, until it returns.
    )


def _exit_stage(name: str, output: Any, context: UpdateContext) -> Any:
    if output is None and context.g is not None:
        raise TypeError(f"The update of {name} returned None: return context.write(...).")
    if isinstance(output, UpdateContext):
        return dataclasses.replace(output, read_terms=frozenset(output.read_terms))
    return output


def _find_first_buffer(spec: Any, values: Any) -> Tree:
    """The shapes that `init` saw, as a tree of weights, or None if the stage has no buffer."""
    for field, value in zip(spec, values, strict=True):
        if isinstance(field, dict):
            value = _find_first_buffer(field.values(), [value[key] for key in field])
            if value is not None:
                return value
        elif isinstance(field, Buffer) and field.where is None:
            return storage.get_template(value)
    return None


def _check_shapes(stored: Tree, grads: Tree) -> None:
    if [x.shape for x in jax.tree.leaves(stored)] != [g.shape for g in jax.tree.leaves(grads)]:
        detail = trees.describe_differences(trees.get_shapes(grads), trees.get_shapes(stored))
        raise ValueError(
            f"grads must have the structure and shapes that init saw, got {detail}. Call "
            "init(params) and update(grads, state, params) with the same params."
        )
