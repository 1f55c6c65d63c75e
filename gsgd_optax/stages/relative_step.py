"""Steps relative to the size of each leaf, and the weight decay that keeps that size."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.extend import (
    MATRIX_KINDS,
    ParamRole,
    Scalar,
    ScalarOrSchedule,
    StateAccessor,
    Step,
    Transformation,
    Tree,
    UpdateContext,
    abs_sq,
    cast_constant,
    check_nonnegative,
    check_positive,
    divide_safely,
    evaluate_schedule,
    infer_roles,
    injectable,
    make_stage,
    make_stateless_stage,
    require_whole_arrays,
    strip_metadata,
    with_auto_axes,
)


class InitialRmsState(NamedTuple):
    """The clipped RMS of each part of each matrix, by its index. It is 0 before the first step."""

    initial_rms: Any


def _measure_rms(weight: jax.Array, role: ParamRole) -> jax.Array:
    """The clipped RMS of each part of a matrix."""
    axis, values = role.split_axis, []
    for part in [weight] if axis is None else jax.lax.split(weight, role.split_sizes, axis):
        _, fan_in, fan_out = role.get_matrix_shape(part.shape)
        n = fan_out if role.kind == "embedding" else max(fan_in, math.sqrt(fan_in * fan_out))
        values.append(jnp.sqrt(jnp.clip(abs_sq(part).mean(), 1 / n, 1)))
    return jnp.stack(values)


def _expand_parts(values: jax.Array, role: ParamRole, ndim: int) -> jax.Array:
    """One value for each part, as an array that broadcasts to the leaf."""
    if role.split_axis is None:
        return values[0]
    repeated = values[np.repeat(np.arange(len(values)), role.split_sizes)]
    return repeated.reshape([-1 if axis == role.split_axis else 1 for axis in range(ndim)])


@injectable
def scale_by_initial_rms(
    embedding: Scalar = 5.0,
    min_vector: Scalar = 0.3,
    max_vector: Scalar = 10.0,
    *,
    head: Scalar = 2.0,
    untied: Scalar = 3.5,
    roles: Any = None,
) -> Transformation:
    r"""Make the step relative to the size of each leaf: $D \leftarrow c \odot D$.

    $$c = \operatorname{clip}\big(\mathrm{RMS}(W_0),\ 1 / \sqrt n,\ 1\big)$$

    $n$ is an embedding's width. For a matrix it is the fan-in, or the geometric mean of both sides
    if that is larger, which sets the scale of one that starts at 0. A vector's initial 0 or 1 says
    nothing about its scale, so each entry has $c = 2\,|W_k|$, clipped. A `decoupled_weight_decay`
    before this stage is scaled too, so that its rate means what it does in AdamW.

    Args:
        embedding: A further factor on the $c$ of an embedding, which raises it to at most 0.6.
        min_vector: The least $c$ of a vector's entry.
        max_vector: The largest.
        head: A further factor on the $c$ of an output head.
        untied: One more on that of an embedding, unless it is tied to the output.
        roles: Overrides of the inferred roles, as in `describe_params`.

    Examples:
        >>> opt, params = optax.chain(gx.scale_by_initial_rms(), gx.lr_schedule(0.1)), jnp.eye(4)
        >>> print(opt.update(params, opt.init(params), params)[0][0, 0])
        -0.0500
    """
    check_positive.constant(
        embedding=embedding, min_vector=min_vector, max_vector=max_vector, head=head, untied=untied
    )

    def init_rms(weights: Tree) -> Tree:
        leaves = zip(*map(jax.tree.leaves, (weights, infer_roles(weights, roles))), strict=True)
        return strip_metadata(
            {
                str(index): jnp.zeros(len(role.get_part_shapes(x.shape)), x.real.dtype)
                for index, (x, role) in enumerate(leaves)
                if role.kind != "vector"
            }
        )

    def compute_scale(weight: jax.Array, role: ParamRole, rms: Any) -> jax.Array:
        if role.kind == "vector":
            limits = (cast_constant(x, weight) for x in (min_vector, max_vector))
            return jnp.clip(2 * abs(weight), *limits)
        rms = _expand_parts(rms, role, weight.ndim)
        if role.kind == "embedding":
            c = jnp.minimum(rms * cast_constant(embedding, rms), jnp.maximum(rms, 0.6))
            return c if role.is_tied else c * cast_constant(untied, rms)
        return rms * cast_constant(head, rms) if role.kind == "head" else rms

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        params, direction = context.require("params"), context.get_direction()
        require_whole_arrays("scale_by_initial_rms", params)
        leaves = jax.tree.leaves(params)
        structure: Any = jax.tree.structure(params)
        leaf_roles, rms = infer_roles(params, roles), state["initial_rms"]
        role_list = jax.tree.leaves(leaf_roles)

        def measure_rms(*leaves: jax.Array) -> dict[str, jax.Array]:
            measure = jax.jit(_measure_rms, static_argnums=1)
            return {key: measure(leaves[int(key)], role_list[int(key)]) for key in rms}

        # Not in init, because pretrained weights are often loaded after it.
        if isinstance(rms, dict):
            measure = functools.partial(with_auto_axes(measure_rms, like=rms), *leaves)
            is_unset = next(iter(rms.values()))[0] == 0
            rms = state.set_value("initial_rms", jax.lax.cond(is_unset, measure, lambda: rms))
        else:
            rms = {}
        rms = structure.unflatten([rms.get(str(index), 1.0) for index in range(len(leaves))])
        scales = jax.tree.map(compute_scale, params, leaf_roles, rms)

        direction = jax.tree.map(lambda d, c: d * jnp.asarray(c, d.dtype), direction, scales)
        return context.write(leaf_scales=scales).write_direction(direction)

    return make_stage("scale_by_initial_rms", update, InitialRmsState(init_rms))


@injectable
def quadratic_weight_decay(
    rate: ScalarOrSchedule, max_learning_rate: ScalarOrSchedule | None = None, *, roles: Any = None
) -> Transformation:
    r"""Add $-\rho\,\alpha_k^2\,W_k$ to the step of each matrix.

    Noisy steps add to $\|W\|^2$ in proportion to $\alpha_k^2$, so this holds the norm steady at any
    learning rate (Defazio 2025). A weight whose direction is 0, as in a frozen leaf, is unchanged.
    An embedding is decayed only if its role is tied, so that it is the output layer too.

    Args:
        rate: $\rho$.
        max_learning_rate: $a$. If a policy exceeds it, the weights are far from their solution, and
            $a^2 / \alpha_k$ replaces $\alpha_k$ here, so that they can grow.
        roles: Overrides of the inferred roles, as in `describe_params`.

    Examples:
        >>> opt, one = optax.chain(gx.quadratic_weight_decay(1.0), gx.lr_schedule(0.1)), jnp.eye(1)
        >>> print(opt.update(one, opt.init(one), one)[0])
        [[-0.110]]
    """
    check_nonnegative(rate=rate)
    check_nonnegative.optional(max_learning_rate=max_learning_rate)

    def update(context: UpdateContext) -> UpdateContext:
        params = context.require("params")
        leaf_roles = infer_roles(params, roles)

        def compute_term(step: Step) -> Tree:
            alpha, k = step.learning_rate, step.count
            factor = -cast_constant(evaluate_schedule(rate, k), params) * alpha * alpha
            if max_learning_rate is not None:
                limit = cast_constant(evaluate_schedule(max_learning_rate, k), params)
                factor *= jnp.minimum(divide_safely(limit, jnp.asarray(alpha), 1), 1) ** 4

            def decay_leaf(d: jax.Array, weight: jax.Array, role: Any) -> jax.Array | None:
                if role.kind not in MATRIX_KINDS and not role.is_tied:
                    return None
                is_decayed = (d != 0) & (abs(weight) < math.inf)
                return jnp.asarray(factor, d.dtype) * jnp.where(is_decayed, weight, 0)

            return jax.tree.map(decay_leaf, step.direction, params, leaf_roles)

        return context.add_step_term(compute_term)

    return make_stateless_stage("quadratic_weight_decay", update)
