"""LAMB, LARS and Adafactor, with optax's argument names, defaults and numbers."""

from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    Scalar,
    ScalarOrSchedule,
    Transformation,
    check_decay,
    check_nonnegative,
    check_positive,
    injectable,
    make_preset,
)
from gsgd_optax.presets.optional_stages import make_first_moment_stage, override_state_dtype
from gsgd_optax.stages.correction import variance_correction
from gsgd_optax.stages.direction import map_direction
from gsgd_optax.stages.factored_moment import factored_second_moment
from gsgd_optax.stages.heavy_ball import heavy_ball
from gsgd_optax.stages.leaf_scaling import clip_direction_rms, scale_by_param_rms, trust_ratio
from gsgd_optax.stages.learning_rate import lr_schedule
from gsgd_optax.stages.policy_evaluation import PolicyLike
from gsgd_optax.stages.regularization import decoupled_weight_decay
from gsgd_optax.stages.second_moment import ema_second_moment
from gsgd_optax.wrappers.lookahead import at_lookahead


@injectable
def lamb(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-6,
    eps_root: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""LAMB (You et al. 2020): AdamW's direction $D$, times $\|W\| / \|D\|$ at each leaf.

    Examples:
        >>> opt = gx.lamb(0.1)
        >>> print(opt.update(3.0, opt.init(2.0), 2.0)[0])
        -0.2000
    """
    check_decay(b2=b2)
    return make_preset(
        ema_second_moment(b2, debias=True, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=False, eps_root=eps_root),
        make_first_moment_stage(b1, False, state_dtype),
        trust_ratio(weight_decay=weight_decay, weight_decay_mask=mask),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable(static=["trust_ratio_mask"])
def lars(
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = True,
    trust_coefficient: ScalarOrSchedule = 0.001,
    eps: Scalar = 0.0,
    trust_ratio_mask: Any = True,
    momentum: ScalarOrSchedule = 0.9,
    nesterov: bool = False,
    *,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""LARS (You et al. 2017): a heavy ball on $D = g + \lambda W$, times $c\,\|W\| / \|D\|$.

    With `nesterov` the params are the heavy ball's lookahead point.

    Examples:
        >>> opt = gx.lars(100.0)
        >>> print(opt.update(3.0, opt.init(2.0), 2.0)[0])
        -0.2000
    """
    check_nonnegative(trust_coefficient=trust_coefficient)
    decay = {"weight_decay": weight_decay, "weight_decay_mask": weight_decay_mask}
    optimizer = make_preset(
        trust_ratio(trust_coefficient, eps, trust_ratio_mask, **decay),
        heavy_ball(momentum, state_dtype=state_dtype),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )
    return at_lookahead(optimizer) if nesterov else optimizer


@injectable(static=["min_dim_size_to_factor", "dtype_momentum"])
def adafactor(
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Scalar = 0.8,
    decay_offset: Scalar = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Scalar | None = 1.0,
    momentum: Scalar | None = None,
    dtype_momentum: Any = jnp.float32,
    weight_decay_rate: ScalarOrSchedule | None = None,
    eps: Scalar = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
    *,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""Adafactor (Shazeer and Stern 2018): $g / \sqrt v$ with a factored $v$, clipped and relative.

    The decay of $v$ is $1 - (k + 1)^{-0.8}$. As in optax, a learning rate of None is 1, and weight
    decay is not multiplied by it.

    Examples:
        >>> opt = gx.adafactor(0.1)
        >>> print(opt.update(3.0, opt.init(2.0), 2.0)[0])
        -0.2000
    """
    check_positive.constant(decay_rate=decay_rate)
    check_nonnegative.optional(weight_decay_rate=weight_decay_rate)

    def compute_decay(k: jax.Array) -> jax.Array:
        return 1 - jnp.maximum(k.astype(float) + 1 - decay_offset, 1) ** -decay_rate

    min_size = min_dim_size_to_factor if factored else None
    is_default_dtype = dtype_momentum is jnp.float32
    momentum_dtype = override_state_dtype(
        state_dtype, dtype_momentum=None if is_default_dtype else dtype_momentum
    )
    return make_preset(
        factored_second_moment(
            compute_decay, eps, min_dim_size_to_factor=min_size, state_dtype=state_dtype
        ),
        variance_correction(0.0),
        None if clipping_threshold is None else clip_direction_rms(clipping_threshold),
        scale_by_param_rms() if multiply_by_parameter_scale else None,
        None if momentum is None else map_direction(lambda d: d * (1 - momentum)),
        None if momentum is None else heavy_ball(momentum, state_dtype=momentum_dtype),
        None
        if weight_decay_rate is None
        else decoupled_weight_decay(
            weight_decay_rate, weight_decay_mask, scale_by_learning_rate=False
        ),
        lr_schedule(1.0 if learning_rate is None else learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )
