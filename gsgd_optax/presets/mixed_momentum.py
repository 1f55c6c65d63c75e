"""Lion and AdEMAMix, with optax's argument names, defaults and numbers."""

from typing import Any

import jax.numpy as jnp

from gsgd_optax.extend import (
    Scalar,
    ScalarOrSchedule,
    Transformation,
    check_decay,
    injectable,
    make_preset,
)
from gsgd_optax.presets.optional_stages import make_decay_stage, override_state_dtype
from gsgd_optax.stages.correction import variance_correction
from gsgd_optax.stages.direction import map_direction
from gsgd_optax.stages.learning_rate import lr_schedule
from gsgd_optax.stages.mixed_moment import ademamix_first_moment, lion_first_moment
from gsgd_optax.stages.policy_evaluation import PolicyLike
from gsgd_optax.stages.second_moment import ema_second_moment


@injectable
def lion(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule | None = 1e-3,
    mask: Any = None,
    *,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""Lion (Chen et al. 2023): $W \leftarrow W - \alpha_k\,(\mathrm{sign}(m) + \lambda W)$.

    Examples:
        >>> opt = gx.lion(0.1, weight_decay=0.5)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1500
    """
    return make_preset(
        lion_first_moment(b1, b2, state_dtype=override_state_dtype(state_dtype, mu_dtype=mu_dtype)),
        map_direction(jnp.sign),
        make_decay_stage(weight_decay, mask),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def ademamix(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 5.0,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule | None = 0.0,
    mask: Any = None,
    *,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""AdEMAMix (Pagliardini et al. 2024): `adamw` with $\hat m_1 + \alpha\,m_2$ for $\hat m$.

    Examples:
        >>> opt = gx.ademamix(0.1, b3=0.9)
        >>> print(opt.update(3.0, opt.init(1.0), 1.0)[0])
        -0.1500
    """
    check_decay(b2=b2)
    moment_dtype = override_state_dtype(state_dtype, mu_dtype=mu_dtype)
    return make_preset(
        ema_second_moment(b2, debias=True, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=False, eps_root=eps_root),
        ademamix_first_moment(b1, b3, alpha, state_dtype=moment_dtype),
        make_decay_stage(weight_decay, mask),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )
