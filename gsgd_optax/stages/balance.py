"""Stages that balance the fan-in rows of each matrix."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    MATRIX_KINDS,
    Scalar,
    Transformation,
    UpdateContext,
    abs_sq,
    check_nonnegative,
    check_positive,
    divide_safely,
    infer_roles,
    make_matrix_stage,
    make_stateless_stage,
    require_whole_arrays,
)
from gsgd_optax.stages.squaring import sqrt


def balanced_correction(eps: Scalar = 1e-4) -> Transformation:
    r"""Like `variance_correction`, but with longer steps on the fan-in rows of small gradient.

    $$w = \frac{r}{\sqrt v + \varepsilon\sqrt{\bar v}}, \qquad
      r \propto \Big(\frac{\bar v_{\text{row}}}{\bar v} + 0.01\Big)^{-1/3}$$

    A bar is a mean over the matrix or the row, and $r$ has a root mean square of 1. As
    $\varepsilon$ is relative, the step is the same at any scale of the loss, and what rounding
    leaves in a direction without gradient is not amplified.

    Examples:
        >>> q = gx.ema_second_moment(0.0)
        >>> opt = optax.chain(q, gx.balanced_correction(), gx.lr_schedule(1))
        >>> grad = jnp.array([[1.0], [4.0]])
        >>> print(*opt.update(grad, opt.init(grad))[0][:, 0])
        -1.309 -0.533
    """
    check_positive.constant(eps=eps)

    def compute_w(v: jax.Array, role: Any) -> jax.Array:
        is_vector = role.kind == "vector"
        column_axes = tuple(range(v.ndim)) if is_vector else role.fan_out_axes
        column_count = math.prod(v.shape[axis] for axis in column_axes)
        rows = jnp.sum(v * (1 / max(column_count, 1)), column_axes, keepdims=True)
        mean = jnp.mean(rows, role.fan_in_axes, keepdims=True)
        mean = jnp.where(mean > 0, mean, 1)
        r_squared = (rows / mean + 0.01) ** (-2 / 3)
        r = jnp.sqrt(r_squared / r_squared.mean(role.fan_in_axes, keepdims=True))
        return r / (sqrt(v) + jnp.asarray(eps, v.dtype) * jnp.sqrt(mean))

    def update(context: UpdateContext) -> UpdateContext:
        v = context.require("v")
        require_whole_arrays("balanced_correction", v)
        return context.write(w=jax.tree.map(compute_w, v, infer_roles(v)))

    return make_stateless_stage("balanced_correction", update)


def balance_rows(
    power: Scalar = 0.4,
    min_rms: Scalar = 0.0,
    *,
    kinds: Sequence[str] = MATRIX_KINDS,
    roles: Any = None,
) -> Transformation:
    r"""Lengthen the step of the inputs whose gradient is small, and give each matrix an RMS of 1.

    $$D_i \leftarrow c\,(s_i + 0.01)^{-p}\,\frac{s_i}{s_i + \delta}\,D_i, \qquad
      s_i = \bar v_i / \bar v$$

    A bar is a mean over the row or the matrix. $\delta$ is $10^{-9}$ in float32, and removes the
    rows that hold only rounding error. Put it after `orthogonalize`, which would undo it.

    Args:
        power: $p$.
        min_rms: A matrix that arrives with a smaller RMS ends at that fraction of 1. Adam's
            direction is small only after the gradient has collapsed, and a full step would then
            follow stale momentum.
        kinds: The roles to balance. Other leaves pass through.
        roles: Overrides of the inferred roles, as in `describe_params`.

    Examples:
        >>> adam = gx.ema_second_moment(0.0), gx.variance_correction(0.0)
        >>> opt = optax.chain(*adam, gx.balance_rows(0.5), gx.lr_schedule(1.0))
        >>> grad = jnp.array([[1.0], [4.0]])
        >>> print(*opt.update(grad, opt.init(grad))[0][:, 0])
        -1.37 -0.36
    """
    check_nonnegative.constant(power=power, min_rms=min_rms)

    def balance_stack(
        d: jax.Array, state: None, v: jax.Array, power: Scalar, min_rms: Scalar
    ) -> Any:
        row_means = jnp.sum(v * (1 / v.shape[-1]), -1, keepdims=True)
        mean = jnp.sum(row_means * (1 / v.shape[-2]), -2, keepdims=True)
        s = divide_safely(row_means, mean, 0)
        noise_level = (256 * float(jnp.finfo(v.dtype).eps)) ** 2
        factors = (s + 0.01) ** -power * (s / (s + noise_level))
        row_squares = abs_sq(d).mean(-1, keepdims=True)
        rms = sqrt(jnp.mean(factors**2 * row_squares, -2, keepdims=True))
        input_rms = sqrt(row_squares.mean(-2, keepdims=True))
        limit = jnp.asarray(min_rms, input_rms.dtype)
        factors *= jnp.minimum(divide_safely(input_rms, limit, 1), 1)
        return d * jnp.asarray(divide_safely(factors, rms, 0), d.dtype), state

    return make_matrix_stage(
        "balance_rows",
        balance_stack,
        inputs=["v"],
        hyperparameters={"power": power, "min_rms": min_rms},
        kinds=kinds,
        roles=roles,
    )
