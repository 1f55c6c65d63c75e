"""Generalized SGD itself, and the momentum methods."""

from collections.abc import Callable
from typing import Any

from gsgd_optax.extend import (
    Scalar,
    ScalarOrSchedule,
    Transformation,
    Tree,
    check_decay,
    check_nonnegative,
    injectable,
    make_preset,
)
from gsgd_optax.momentum import strongly_convex
from gsgd_optax.presets.optional_stages import make_decay_stage, override_state_dtype
from gsgd_optax.stages.correction import variance_correction
from gsgd_optax.stages.first_moment import ema_first_moment, momentum_buffer
from gsgd_optax.stages.heavy_ball import heavy_ball
from gsgd_optax.stages.learning_rate import lr_schedule
from gsgd_optax.stages.policy_evaluation import PolicyLike
from gsgd_optax.stages.regularization import ascend, coupled_weight_decay, proximal
from gsgd_optax.stages.rules import MomentumRule
from gsgd_optax.stages.second_moment import ema_second_moment
from gsgd_optax.wrappers.lookahead import at_lookahead


@injectable
def gsgd(
    learning_rate: ScalarOrSchedule,
    *,
    policy: PolicyLike | None = None,
    b1: ScalarOrSchedule | None = 0.9,
    b2: ScalarOrSchedule | None = 0.999,
    eps: Scalar = 1e-8,
    momentum: ScalarOrSchedule | MomentumRule | None = None,
    debias: bool = False,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Any = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""Generalized SGD: the five stages, chained. `None` drops a stage.

    $$W_{k+1} = W_k - \alpha_k \frac{m}{\sqrt{\varepsilon + v}} + \beta_k\,(W_k - W_{k-1})$$

    Args:
        learning_rate: $\alpha_0$.
        policy: The rule from $\alpha_0$ to $\alpha_k$.
        b1: $\gamma_1$, the decay of $m$.
        b2: $\gamma_2$, the decay of $v$.
        eps: $\varepsilon$, inside the root.
        momentum: $\beta_k$.
        debias: Correct the bias of both averages.
        weight_decay: Decoupled weight decay.
        mask: The leaves to decay.
        state_dtype: `bfloat16` or `int8` for compact state.
        residual_bits: The width of a 16-bit weight's remainder: 16, 8 or 0. By default 8 with
            int8 state, and else 16.

    Examples:
        >>> opt = gx.gsgd(0.1, b1=0.5, b2=0.75, momentum=0.5)
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -0.1000
    """
    check_decay.optional(b1=b1, b2=b2)
    check_nonnegative.constant(eps=eps)
    return make_preset(
        None if b2 is None else ema_second_moment(b2, debias=debias, state_dtype=state_dtype),
        None if b2 is None else variance_correction(eps),
        None if b1 is None else ema_first_moment(b1, debias=debias, state_dtype=state_dtype),
        None if momentum is None else heavy_ball(momentum, state_dtype=state_dtype),
        make_decay_stage(weight_decay, mask),
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable(static=["accumulator_dtype"])
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    dampening: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    policy: PolicyLike | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""SGD with momentum, as PyTorch computes it.

    $$g \leftarrow \pm g + \lambda W, \qquad b \leftarrow \mu b + (1 - \tau)\,g, \qquad
      W \leftarrow W - \alpha_k\,(b \text{ or } g + \mu b)$$

    The first step sets $b = g$. `maximize` flips the sign first, so weight decay still shrinks
    the weights. Nesterov with dampening is allowed.

    Examples:
        >>> opt = gx.sgd(0.1, weight_decay=0.5, maximize=True)
        >>> print(opt.update(1.0, opt.init(1.0), 1.0)[0])
        0.0500
    """
    check_nonnegative(weight_decay=weight_decay)
    buffer = momentum_buffer(
        0.0 if momentum is None else momentum,
        dampening=dampening,
        nesterov=nesterov,
        state_dtype=override_state_dtype(state_dtype, accumulator_dtype=accumulator_dtype),
    )
    return make_preset(
        ascend() if maximize else None,
        coupled_weight_decay(weight_decay),
        None if momentum is None else buffer,
        lr_schedule(learning_rate, policy),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable(static=["prox"])
def nesterov(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule | MomentumRule = 0.9,
    *,
    policy: PolicyLike | None = None,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Any = None,
    prox: Callable[[Tree, Scalar], Tree] | None = None,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""Nesterov's accelerated gradient, with true lookahead, in a plain training loop.

    $$y_k = W_k + \beta_k (W_k - W_{k-1}), \qquad
      W_{k+1} = \mathrm{prox}\big(y_k - \alpha_k \nabla f(y_k)\big)$$

    The loop's params are $y_k$, and `eval_params` gives $W_k$. With `gx.momentum.fista()` and a
    `prox` this is FISTA.

    Examples:
        >>> opt = gx.nesterov(0.1, 0.9)
        >>> print(opt.update(1.0, opt.init(0.0), 0.0)[0])
        -0.1900
    """
    return at_lookahead(
        make_preset(
            heavy_ball(momentum, state_dtype=state_dtype),
            make_decay_stage(weight_decay, mask),
            None if prox is None else proximal(prox),
            lr_schedule(learning_rate, policy),
            state_dtype=state_dtype,
            residual_bits=residual_bits,
        )
    )


@injectable
def polyak_heavy_ball(
    L: Scalar,
    mu: Scalar,
    *,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""Heavy ball with Polyak's tuning, the fastest on a quadratic with curvature in $[\mu, L]$.

    $$\alpha = \frac{4}{(\sqrt L + \sqrt\mu)^2}, \qquad
      \beta = \Big(\frac{\sqrt L - \sqrt\mu}{\sqrt L + \sqrt\mu}\Big)^2$$

    On other strongly convex losses it can cycle.

    Examples:
        >>> opt = gx.polyak_heavy_ball(L=9.0, mu=1.0)
        >>> print(opt.update(1.0, opt.init(0.0))[0])
        -0.25
    """
    return make_preset(
        heavy_ball(strongly_convex(L, mu) ** 2, state_dtype=state_dtype),
        lr_schedule(4 / (L**0.5 + mu**0.5) ** 2),
        state_dtype=state_dtype,
        residual_bits=residual_bits,
    )


@injectable
def triple_momentum(
    L: Scalar,
    mu: Scalar,
    *,
    state_dtype: Any = None,
    residual_bits: int | None = None,
) -> Transformation:
    r"""Triple momentum (Van Scoy, Freeman and Lynch 2018), for any strongly convex smooth loss.

    With $\rho = 1 - \sqrt{\mu/L}$ it has $\alpha = (1 + \rho)/L$, $\beta = \rho^2/(2 - \rho)$ and
    the lookahead coefficient $\beta/(1 + \rho)$. The distance to the optimum shrinks like $\rho^k$.

    Examples:
        >>> opt = gx.triple_momentum(L=4.0, mu=1.0)
        >>> update, state = opt.update(1.0, opt.init(0.0), 0.0)
        >>> print(gx.eval_params(update, state))
        -0.3750
    """
    strongly_convex(L, mu)  # Checks both.
    rho = 1 - (mu / L) ** 0.5
    beta = rho**2 / (2 - rho)
    momentum = heavy_ball(beta, lookahead=beta / (1 + rho), state_dtype=state_dtype)
    return at_lookahead(
        make_preset(
            momentum,
            lr_schedule((1 + rho) / L),
            state_dtype=state_dtype,
            residual_bits=residual_bits,
        )
    )
