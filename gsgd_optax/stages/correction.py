"""The stages that turn v into w."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    Buffer,
    Scalar,
    ScalarOrSchedule,
    StateAccessor,
    Transformation,
    Tree,
    UpdateContext,
    cast_constant,
    check_decay,
    check_nonnegative,
    check_positive,
    injectable,
    make_stage,
    make_stateless_stage,
    map_leaves,
)
from gsgd_optax.stages.squaring import invert_root, sqrt, square


class AdaDeltaStepState(NamedTuple):
    e_x: Tree


def variance_correction(
    eps: Scalar = 1e-8, *, eps_in_sqrt: bool = True, eps_root: Scalar = 0.0
) -> Transformation:
    r"""Compute the preconditioner from the second moment: $w = 1 / \sqrt{\varepsilon + v}$.

    Args:
        eps: $\varepsilon$. It may be 0: a coordinate whose $v$ is 0 then stays where it is.
        eps_in_sqrt: If false, $w = 1 / (\sqrt{v} + \varepsilon)$, as in Adam.
        eps_root: Added under the root in either form.

    Examples:
        >>> opt = optax.chain(
        ...     gx.ema_second_moment(0.0), gx.variance_correction(16.0), gx.lr_schedule(1.0)
        ... )
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -0.6000
    """
    check_nonnegative.constant(eps=eps, eps_root=eps_root)

    def update(context: UpdateContext) -> UpdateContext:
        v = context.require("v")
        epsilon, root = (cast_constant(x, v) for x in (eps, eps_root))
        inside, outside = (root + epsilon, 0.0) if eps_in_sqrt else (root, epsilon)
        return context.write(w=map_leaves(lambda v: invert_root(v, inside, outside), v))

    return make_stateless_stage("variance_correction", update, is_elementwise=True)


def rectified_correction(
    decay: Scalar = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    *,
    eps_root: Scalar = 0.0,
    threshold: Scalar = 5.0,
) -> Transformation:
    r"""Trust $v$ only as far as its sample size allows, as in RAdam (Liu et al. 2020).

    With $t = k + 1$, $\rho_\infty = 2/(1-\gamma_2) - 1$ and
    $\rho = \rho_\infty - 2t\gamma_2^t/(1-\gamma_2^t)$, it is $w = 1$ while $\rho$ is below
    `threshold`, and then

    $$w = \sqrt{\frac{(\rho-4)(\rho-2)\rho_\infty}{(\rho_\infty-4)(\rho_\infty-2)\rho}}
          \cdot \frac{1}{\sqrt{v} + \varepsilon}$$

    Examples:
        >>> opt = optax.chain(
        ...     gx.ema_second_moment(debias=True), gx.rectified_correction(), gx.lr_schedule(0.1)
        ... )
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -0.3000
    """
    check_decay.constant(decay=decay)
    check_nonnegative(eps=eps)
    check_nonnegative.constant(eps_root=eps_root, threshold=threshold)

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        one_minus_decay = jnp.asarray(state.get_decay(decay)[1], state.dtype)
        t = state.count.astype(state.dtype) + 1
        rho_inf = 2 / one_minus_decay - 1
        rho = rho_inf - 2 * t / jnp.expm1(-t * jnp.log1p(-one_minus_decay))
        is_adaptive = (rho >= state.get_hyperparameter(threshold)) & (rho > 4)
        rho, rho_inf = (jnp.where(is_adaptive, x, 5) for x in (rho, rho_inf))
        r = jnp.sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
        inside, outside = state.get_hyperparameter(eps_root), state.get_hyperparameter(eps)
        w = map_leaves(
            lambda v: jnp.where(is_adaptive, r * invert_root(v, inside, outside), 1),
            context.require("v"),
        )
        return context.write(w=w)

    return make_stage("rectified_correction", update)


@injectable
def adadelta_correction(
    decay: ScalarOrSchedule = 0.9, eps: Scalar = 1e-6, *, state_dtype: Any = None
) -> Transformation:
    r"""Give the step the units of the weights, as in AdaDelta (Zeiler 2012).

    $$w = \sqrt{\frac{u + \varepsilon}{v + \varepsilon}}, \qquad
      u \leftarrow \rho u + (1 - \rho)\,|w \odot g|^2$$

    Examples:
        >>> opt = optax.chain(
        ...     gx.ema_second_moment(0.0), gx.adadelta_correction(eps=1e-4), gx.lr_schedule(1.0)
        ... )
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -0.01000
    """
    check_decay(decay=decay)
    check_positive.constant(eps=eps)

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        v, squares = context.require("v"), square(context.g)
        (rho, one_minus_decay), epsilon = state.get_decay(decay), state.get_hyperparameter(eps)

        def update_u(u: jax.Array, g2: jax.Array, v: jax.Array) -> jax.Array:
            return rho * u + one_minus_decay * (u + epsilon) * (g2 / (v + epsilon))

        def compute_w(u: jax.Array, g2: jax.Array, v: jax.Array) -> jax.Array:
            # update_u solved for the old u: reading that here would make XLA copy it.
            denominator = rho * v + one_minus_decay * g2
            return sqrt(u + rho * epsilon) * invert_root(denominator, rho * epsilon, 0.0)

        u = state.update_value("e_x", update_u, squares, v)
        return context.write(w=map_leaves(compute_w, u, squares, v))

    spec = AdaDeltaStepState(e_x=Buffer(is_square=True))
    return make_stage("adadelta_correction", update, spec, state_dtype=state_dtype)
