"""Direction transforms that scale each leaf by its own norms."""

from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    Scalar,
    ScalarOrSchedule,
    StateAccessor,
    Transformation,
    UpdateContext,
    abs_sq,
    cast_constant,
    check_nonnegative,
    check_positive,
    injectable,
    make_stage,
    make_stateless_stage,
    map_leaves,
    require_whole_arrays,
)
from gsgd_optax.stages.regularization import add_weight_decay
from gsgd_optax.stages.squaring import sqrt


def _compute_rms(x: jax.Array) -> jax.Array:
    return sqrt(abs_sq(x).sum() / max(x.size, 1))


@injectable
def trust_ratio(
    coefficient: ScalarOrSchedule = 1.0,
    eps: Scalar = 0.0,
    mask: Any = None,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
) -> Transformation:
    r"""Make each leaf's step proportional to its norm, as in LARS and LAMB (You et al. 2017, 2020).

    $$D \leftarrow D + \lambda W, \qquad D \leftarrow c\,\frac{\|W\|}{\|D\| + \varepsilon}\,D$$

    The ratio is 1 where either norm is 0, and at the leaves that `mask` leaves out.

    Examples:
        >>> opt = optax.chain(gx.trust_ratio(), gx.lr_schedule(0.1))
        >>> print(opt.update(7.0, opt.init(2.0), 2.0)[0])
        -0.2000
    """
    check_nonnegative(coefficient=coefficient, weight_decay=weight_decay)
    check_nonnegative.constant(eps=eps)

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        params = context.get_point("lookahead_point")
        require_whole_arrays("trust_ratio", params)
        c, epsilon, rate = map(state.get_hyperparameter, (coefficient, eps, weight_decay))

        def scale_leaf(d: jax.Array, weight: jax.Array, is_selected: Any) -> jax.Array:
            d_norm, weight_norm = (sqrt(abs_sq(x).sum()) for x in (d, weight))
            is_scaled = is_selected & (d_norm != 0) & (weight_norm != 0)
            return d * jnp.where(
                is_scaled, c * weight_norm / jnp.where(is_scaled, d_norm + epsilon, 1), 1
            )

        flags = context.get_mask(weight_decay_mask)
        direction = add_weight_decay(context.get_direction(), rate, flags, params)
        return context.write_direction(
            jax.tree.map(scale_leaf, direction, params, context.get_mask(mask))
        )

    return make_stage("trust_ratio", update)


def clip_direction_rms(threshold: Scalar = 1.0) -> Transformation:
    r"""Limit each leaf of the direction: $D \leftarrow D / \max(1, \mathrm{RMS}(D) / d)$.

    Examples:
        >>> opt = optax.chain(gx.clip_direction_rms(2.0), gx.lr_schedule(1.0))
        >>> print(opt.update(7.0, opt.init(0.0))[0])
        -2.000
    """
    check_positive.constant(threshold=threshold)

    def update(context: UpdateContext) -> UpdateContext:
        direction = context.get_direction()
        require_whole_arrays("clip_direction_rms", direction)
        limit = cast_constant(threshold, direction)
        return context.write_direction(
            map_leaves(lambda d: d * (1 / jnp.maximum(1, _compute_rms(d) / limit)), direction)
        )

    return make_stateless_stage("clip_direction_rms", update)


def scale_by_param_rms(minimum: Scalar = 1e-3) -> Transformation:
    r"""Make the step relative to the weights: $D \leftarrow \max(\mathrm{RMS}(W), \epsilon)\,D$.

    Examples:
        >>> opt = optax.chain(gx.scale_by_param_rms(), gx.lr_schedule(1.0))
        >>> print(opt.update(3.0, opt.init(2.0), 2.0)[0])
        -6.000
    """
    check_nonnegative.constant(minimum=minimum)

    def update(context: UpdateContext) -> UpdateContext:
        params = context.get_point("lookahead_point")
        require_whole_arrays("scale_by_param_rms", params)
        floor = cast_constant(minimum, params)
        return context.write_direction(
            map_leaves(
                lambda d, x: d * jnp.maximum(_compute_rms(x), floor),
                context.get_direction(),
                params,
            )
        )

    return make_stateless_stage("scale_by_param_rms", update)
