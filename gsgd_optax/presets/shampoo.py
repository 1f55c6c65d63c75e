"""Shampoo, with AdamW's step size."""

from typing import Any

from gsgd_optax.extend import (
    Scalar,
    ScalarOrSchedule,
    Transformation,
    check_decay,
    injectable,
    make_preset,
)
from gsgd_optax.presets.optional_stages import make_decay_stage, make_first_moment_stage
from gsgd_optax.stages.correction import variance_correction
from gsgd_optax.stages.learning_rate import lr_schedule
from gsgd_optax.stages.second_moment import ema_second_moment
from gsgd_optax.stages.shampoo import shampoo_direction


@injectable(static=["matrix_eps", "root", "block_size", "refresh_interval"])
def shampoo(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule | None = 0.0,
    mask: Any = None,
    *,
    nesterov: bool = True,
    matrix_eps: float = 1e-6,
    root: int = 2,
    kl: bool = False,
    block_size: int = 1024,
    refresh_interval: int = 10,
    roles: Any = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""Shampoo's direction on each block of a matrix, at the norm of Adam's, and AdamW elsewhere.

    $$W \leftarrow W - \alpha_k\,\big(c\,\hat L^{-1/p}\,\hat m\,\hat R^{-1/p} + \lambda W\big)$$

    `b2` is the decay of $v$, $L$ and $R$. With `nesterov`, $\hat m$ is NAdam's, as in `muon`. The
    arguments from `matrix_eps` to `roles` are those of `shampoo_direction`.

    Examples:
        >>> opt, grad = gx.shampoo(0.1, root=4), jnp.diag(jnp.array([3.0, -0.5]))
        >>> print(jnp.diag(opt.update(grad, opt.init(grad), grad)[0]))
        [-0.147 0.147]
    """
    check_decay(b2=b2)
    options: Any = {"block_size": block_size, "refresh_interval": refresh_interval, "roles": roles}
    return make_preset(
        ema_second_moment(b2, debias=True, state_dtype=state_dtype),
        variance_correction(eps, eps_in_sqrt=False),
        make_first_moment_stage(b1, nesterov, state_dtype),
        shampoo_direction(b2, matrix_eps, root=root, kl=kl, **options),
        make_decay_stage(weight_decay, mask),
        lr_schedule(learning_rate),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )
