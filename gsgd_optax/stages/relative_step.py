"""Steps relative to the size of each leaf, and the weight decay that keeps that size."""

import functools
import math
from collections.abc import Sequence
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

_GROWTH, _SHRINKAGE = 1.2, 0.75  # Of a scale that is below its default, in one step.


class InitialRmsState(NamedTuple):
    """For each matrix, by its index, the rows r_0 and r of its parts. They start at 0."""

    initial_rms: Any


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _update_rms(old: jax.Array, weight: jax.Array, g: jax.Array, role: ParamRole) -> Any:
    """The new rows r_0 and r, the mean of log(r√n) up to 0, and the largest mean of |g W|."""
    products = jnp.where(g == 0, 0, (g.conj() * weight).real)  # A constant may be infinite.
    rows, defaults = [], []
    for part, product in zip(*(_split_parts(x, role) for x in (weight, products)), strict=True):
        _, fan_in, fan_out = role.get_matrix_shape(part.shape)
        n = fan_out if role.kind == "embedding" else max(fan_in, math.sqrt(fan_in * fan_out))
        defaults.append(n**-0.5)
        rows.append(jnp.stack([abs_sq(part).mean(), product.sum(), abs(product).mean()]))
    mean_square, slope, sensitivity = jnp.stack(rows, 1).astype(old.dtype)
    default = jnp.asarray(defaults, old.dtype)
    has_default = (mean_square == 0) | (role.kind == "embedding")
    rms = jnp.sqrt(jnp.clip(mean_square, jnp.where(has_default, default**2, 0), 1))
    initial = jnp.where(old[0] == 0, rms, old[0])
    proposal = jnp.where(slope < 0, _GROWTH * old[1], _SHRINKAGE * old[1])
    scale = jnp.maximum(initial, jnp.minimum(jnp.maximum(proposal, rms), default))
    log_ratio = jnp.log(jnp.minimum(scale / default, 1)).mean()
    return jnp.stack([initial, scale]), log_ratio, sensitivity.max()


def _split_parts(x: jax.Array, role: ParamRole) -> Sequence[jax.Array]:
    return [x] if role.split_axis is None else jax.lax.split(x, role.split_sizes, role.split_axis)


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

    For a matrix $c = r$, which starts as $r_0 = \min(\mathrm{RMS}(W_0), 1)$. The default scale is
    $1 / \sqrt n$, with $n$ the fan-in, or the geometric mean of both sides if that is larger. It is
    the $r_0$ of a matrix of zeros. A smaller $r_0$ may be right, as in a SIREN, or too small:

    $$r \leftarrow \max\big(r_0,\ \min(\max(f r, \mathrm{RMS}(W_k)),\ 1 / \sqrt n)\big), \qquad
      f = 1.2 \text{ if } \langle g, W_k \rangle < 0, \text{ else } 0.75$$

    An embedding's $n$ is its width, and its $r_0$ is at least the default. A vector's initial 0 or
    1 says nothing about its scale, so each entry has $c = 2\,|W_k|$, clipped. An entry takes no
    step if $c\,|g|$ is only rounding error beside a matrix's $|g \odot W|$, as for a bias before
    BatchNorm. A `decoupled_weight_decay` before this stage is scaled too, so that its rate means
    what it does in AdamW.

    Args:
        embedding: A further factor on the $c$ of an embedding, which raises it to at most 0.6.
        min_vector: The least $c$ of a vector's entry. It is multiplied by the geometric mean of
            $\min(r \sqrt n, 1)$ over the matrices.
        max_vector: The largest $c$ of a vector's entry.
        head: A further factor on the $c$ of an output head.
        untied: A further factor on the $c$ of an embedding that is not also the output layer.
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
                str(index): jnp.zeros((2, len(role.get_part_shapes(x.shape))), x.real.dtype)
                for index, (x, role) in enumerate(leaves)
                if role.kind != "vector"
            }
        )

    def compute_scale(weight: jax.Array, role: ParamRole, rms: Any, ratio: Scalar) -> jax.Array:
        if role.kind == "vector":
            low, high, ratio = (cast_constant(x, weight) for x in (min_vector, max_vector, ratio))
            return jnp.clip(2 * abs(weight), ratio * low, high)
        rms = _expand_parts(rms[1], role, weight.ndim)
        if role.kind == "embedding":
            c = jnp.minimum(rms * cast_constant(embedding, rms), jnp.maximum(rms, 0.6))
            return c if role.is_tied else c * cast_constant(untied, rms)
        return rms * cast_constant(head, rms) if role.kind == "head" else rms

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        params, direction = context.require("params"), context.get_direction()
        require_whole_arrays("scale_by_initial_rms", params)
        leaves, grads, directions, leaf_roles = map(
            jax.tree.leaves, (params, context.g, direction, infer_roles(params, roles))
        )
        old = state["initial_rms"] if isinstance(state["initial_rms"], dict) else {}

        def update_all(old: Tree, leaves: Tree, grads: Tree) -> Any:
            results = {
                key: _update_rms(x, leaves[int(key)], grads[int(key)], leaf_roles[int(key)])
                for key, x in old.items()
            }
            summaries = jnp.array([[state.cast_scalar(y) for y in x[1:]] for x in results.values()])
            rms = {key: x[0] for key, x in results.items()}
            return rms, jnp.exp(summaries[:, 0].mean()), summaries[:, 1].max()

        rms, ratio, sensitivity = {}, 1.0, 0.0
        if old:  # r_0 is not measured in init, as pretrained weights are often loaded after it.
            like = old, state.count, state.count
            rms, ratio, sensitivity = with_auto_axes(update_all, like=like)(old, leaves, grads)
            state.set_value("initial_rms", rms)

        scales = []
        for index, (weight, g, role) in enumerate(zip(leaves, grads, leaf_roles, strict=True)):
            scales.append(c := compute_scale(weight, role, rms.get(str(index)), ratio))
            if role.kind == "vector":
                noise = jnp.asarray(256 * float(jnp.finfo(c.dtype).eps) * sensitivity, c.dtype)
                c = c * jnp.clip(divide_safely(c * abs(g).astype(c.dtype), noise, 2) - 1, 0, 1)
            directions[index] *= c.astype(directions[index].dtype)
        unflatten = functools.partial(jax.tree.unflatten, jax.tree.structure(params))
        return context.write(leaf_scales=unflatten(scales)).write_direction(unflatten(directions))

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
