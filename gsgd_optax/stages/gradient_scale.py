"""A gradient that is the same at any scale of the loss, and has no spikes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    Range,
    Scalar,
    StateAccessor,
    Transformation,
    UpdateContext,
    cast_constant,
    check_decay,
    divide_safely,
    make_stage,
    require_whole_arrays,
    sum_tree,
)
from gsgd_optax.stages.regularization import replace_gradient

_MAX_RATIO = 1e6  # Between the peak and the unit, so that the squares of g stay in range.


class GradientScaleState(NamedTuple):
    """p and u. Each is 0 until a gradient is not."""

    gradient_peak: Any
    gradient_unit: Any


def rescale_gradient(max_growth: Scalar = 10.0, decay: Scalar = 0.99) -> Transformation:
    r"""Clip spikes in the gradient, and divide it by the mean magnitude of the first gradient.

    $$s = \operatorname{mean} |g|, \qquad g \leftarrow \frac{\min(s, \tau p)}{s}\,\frac{g}{u},
      \qquad p \leftarrow \max\big(\gamma p, \min(s, \tau p)\big)$$

    The peak $p$ and the unit $u$ start at the first $s$ that is not 0. The unit is constant while
    the gradient is within a factor of $10^6$ of it, so the moments see the gradient rise and fall.
    Put this stage first in the chain.

    Args:
        max_growth: $\tau$.
        decay: $\gamma$.

    Examples:
        >>> opt = optax.chain(gx.rescale_gradient(), gx.lr_schedule(1.0))
        >>> first, state = opt.update(1e-20, opt.init(0.0))
        >>> print(first, opt.update(1e-5, state)[0])
        -1.000 -10.00
    """
    Range(1).constant(max_growth=max_growth)
    check_decay.constant(decay=decay)

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        g = context.g
        require_whole_arrays("rescale_gradient", g)
        # Half of the division precedes the sum, which then neither overflows nor underflows.
        root = max(sum(x.size for x in jax.tree.leaves(g)), 1) ** -0.5
        size = root * sum_tree(jax.tree.map(lambda x: (root * abs(x)).sum(), g))
        peak, unit = (jnp.where(x == 0, size, x) for x in state.values)
        clipped = jnp.minimum(size, state.get_hyperparameter(max_growth) * peak)
        peak = jnp.maximum(state.get_hyperparameter(decay) * peak, clipped)
        peak = jnp.where(size == 0, state["gradient_peak"], jnp.minimum(peak, _MAX_RATIO * size))
        unit = jnp.clip(unit, peak / _MAX_RATIO, peak * _MAX_RATIO)
        state.set_value("gradient_peak", peak)
        state.set_value("gradient_unit", jnp.where(size == 0, state["gradient_unit"], unit))
        factor = divide_safely(divide_safely(clipped, unit, 0), size, size)
        return replace_gradient(context, jax.tree.map(lambda x: x * cast_constant(factor, x), g))

    return make_stage("rescale_gradient", update, GradientScaleState(0.0, 0.0))
