"""Schedule-free SGD and AdamW, with optax's argument names, defaults and numbers."""

from typing import Any

import jax.numpy as jnp

from gsgd_optax.extend import (
    Range,
    Scalar,
    ScalarOrSchedule,
    Transformation,
    check_decay,
    check_nonnegative,
    evaluate_schedule,
    injectable,
    make_preset,
)
from gsgd_optax.presets.optional_stages import make_decay_stage
from gsgd_optax.stages.correction import variance_correction
from gsgd_optax.stages.learning_rate import lr_schedule
from gsgd_optax.stages.schedule_free import schedule_free_average
from gsgd_optax.stages.second_moment import ema_second_moment


def _add_warmup(rate: ScalarOrSchedule, warmup_steps: Scalar | None) -> ScalarOrSchedule:
    check_nonnegative(learning_rate=rate)
    if warmup_steps is None:
        return rate
    Range(1).constant(warmup_steps=warmup_steps)
    return lambda k: (
        evaluate_schedule(rate, k)
        * jnp.minimum(k.astype(float) / jnp.asarray(evaluate_schedule(warmup_steps, k), float), 1)
    )


@injectable
def schedule_free_sgd(
    learning_rate: ScalarOrSchedule = 1.0,
    warmup_steps: Scalar | None = None,
    b1: Scalar = 0.9,
    weight_decay: ScalarOrSchedule | None = None,
    weight_lr_power: Scalar = 2.0,
    state_dtype: Any = None,
    *,
    mask: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""SGD under `schedule_free_average`: $u = -\alpha_k\,(g + \lambda y)$.

    $\alpha_k$ rises linearly from 0 over `warmup_steps`. Evaluate at `eval_params`.

    Examples:
        >>> opt = gx.schedule_free_sgd(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.3000
    """
    rate = _add_warmup(learning_rate, warmup_steps)
    return make_preset(
        make_decay_stage(weight_decay, mask),
        schedule_free_average(rate, b1, weight_lr_power, state_dtype=state_dtype),
        lr_schedule(rate),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def schedule_free_adamw(
    learning_rate: ScalarOrSchedule = 0.0025,
    warmup_steps: Scalar | None = None,
    b1: Scalar = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule | None = 0.0,
    weight_lr_power: Scalar = 2.0,
    state_dtype: Any = None,
    *,
    mask: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""AdamW with `schedule_free_average` in place of its first moment and its decay schedule.

    $$u = -\alpha_k \Big(\frac{g}{\sqrt{\hat v} + \varepsilon} + \lambda y\Big)$$

    $\alpha_k$ rises linearly from 0 over `warmup_steps`. Evaluate at `eval_params`.

    Examples:
        >>> opt = gx.schedule_free_adamw(0.1)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1000
    """
    check_decay(b2=b2)
    rate = _add_warmup(learning_rate, warmup_steps)
    return make_preset(
        ema_second_moment(b2, debias=True, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=False),
        make_decay_stage(weight_decay, mask),
        schedule_free_average(rate, b1, weight_lr_power, state_dtype=state_dtype),
        lr_schedule(rate),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )
