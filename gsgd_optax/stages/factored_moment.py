"""Adafactor's Q: the second moment of a matrix from the means of its rows and columns."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.extend import (
    Buffer,
    LeafArray,
    Scalar,
    ScalarOrSchedule,
    StateAccessor,
    Transformation,
    Tree,
    UpdateContext,
    abs_sq,
    check_decay,
    check_nonnegative,
    divide_safely,
    injectable,
    map_leaves,
    require_whole_arrays,
    zeros_like,
)
from gsgd_optax.stages.second_moment import make_q_stage


class FactoredMomentState(NamedTuple):
    """`v` is None at a factored leaf. Elsewhere `v_row` and `v_col` are one zero, as in optax."""

    v_row: Tree
    v_col: Tree
    v: Tree


@injectable(static=["min_dim_size_to_factor"])
def factored_second_moment(
    decay: ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-30,
    *,
    min_dim_size_to_factor: int | None = 128,
    state_dtype: Any = None,
) -> Transformation:
    r"""Keep only the row and column means of $v$, as in Adafactor (Shazeer and Stern 2018).

    $$v_{ij} = r_i\,c_j / \bar r, \qquad r, c \text{ moving averages of the means of }
      |g|^2 + \varepsilon$$

    The two longest axes of a leaf are factored if both reach `min_dim_size_to_factor`. Other
    leaves, and all if it is None, keep a whole $v$, in `state_dtype`.

    Examples:
        >>> q = gx.factored_second_moment(0.0, min_dim_size_to_factor=2)
        >>> opt = optax.chain(q, gx.variance_correction(0.0), gx.lr_schedule(1.0))
        >>> grad = jnp.array([[1.0, 2.0], [3.0, 6.0]])
        >>> print(opt.update(grad, opt.init(grad))[0][0])
        [-1.00 -1.00]
    """
    check_decay(decay=decay)
    check_nonnegative.constant(eps=eps)

    def get_factored_axes(x: jax.Array) -> tuple[int, ...]:
        """The longest and the second longest axis, or none."""
        axes = tuple(np.argsort(x.shape)[:-3:-1].tolist())
        is_factored = len(axes) == 2 and x.shape[axes[1]] >= (min_dim_size_to_factor or math.inf)
        return axes if is_factored else ()

    def compute_means(tree: Tree, side: int, epsilon: Scalar = 0.0) -> Tree:
        def compute_mean(g: jax.Array) -> jax.Array:
            if not (axes := get_factored_axes(g)):
                return jnp.zeros(1, g.real.dtype)
            scaled = g * (1 / g.shape[axes[side]])  # Before the sum, which could overflow.
            return jnp.sum((scaled * g.conj()).real, axes[side]) + epsilon

        return map_leaves(compute_mean, tree)

    def combine_factors(g: jax.Array, v_row: jax.Array, v_col: jax.Array, v: Any) -> jax.Array:
        if not (axes := get_factored_axes(g)):
            return v
        rows, columns = jnp.expand_dims(v_row, axes[0]), jnp.expand_dims(v_col, axes[1])
        row_mean = jnp.sum(rows * (1 / g.shape[axes[1]]), axes[1], keepdims=True)
        return divide_safely(rows, row_mean, 0) * columns

    def compute_v(context: UpdateContext, state: StateAccessor) -> Tree:
        require_whole_arrays("factored_second_moment", context.g)
        epsilon = state.get_hyperparameter(eps)
        v_row = state.update_average("v_row", decay, compute_means(context.g, 0, epsilon))
        v_col = state.update_average("v_col", decay, compute_means(context.g, 1, epsilon))
        unfactored = jax.tree.map(lambda x: None if get_factored_axes(x) else x, context.g)
        v = state.update_average("v", decay, unfactored, lambda g: abs_sq(g) + epsilon)
        return jax.tree.map(combine_factors, context.g, v_row, v_col, v)

    spec = FactoredMomentState(
        v_row=LeafArray(lambda weights: zeros_like(compute_means(weights, 0))),
        v_col=LeafArray(lambda weights: zeros_like(compute_means(weights, 1))),
        v=Buffer(is_square=True, where=lambda weight: not get_factored_axes(weight)),
    )
    return make_q_stage(
        "factored_second_moment", compute_v, spec, state_dtype, is_elementwise=False
    )
