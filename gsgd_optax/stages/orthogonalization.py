"""Direction transforms on whole matrices: orthogonalization and NorMuon's row normalization."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    LeafArray,
    Scalar,
    ScalarOrSchedule,
    StateAccessor,
    Transformation,
    Tree,
    UpdateContext,
    check_count,
    check_decay,
    check_nonnegative,
    injectable,
    make_stage,
    make_stateless_stage,
    require_whole_arrays,
    sharding,
    tree_math,
    trees,
)
from gsgd_optax.matrix import polar, stacking
from gsgd_optax.matrix.roles import ParamRole, infer_roles
from gsgd_optax.stages.squaring import invert_root, sqrt


class RowMomentState(NamedTuple):
    row_nu: Tree


def orthogonalize(
    coefficients: Any = "polar_express",
    iteration_count: int = 5,
    *,
    scale: Callable[[int, int], Scalar] | None = None,
    eps: Scalar = 0.0,
    normalization: str = "frobenius",
    dual_scale: bool = False,
    keep_norm: bool = False,
    dtype: Any = None,
    skip_on_cpu: Callable[[Tree], bool] | None = None,
    kinds: Sequence[str] = ("matrix",),
    roles: Any = None,
) -> Transformation:
    r"""Replace each matrix $D = U \Sigma V^T$ of the direction by about $UV^T$, as Muon does.

    $$X \leftarrow D / (\|D\| + \varepsilon), \qquad
      X \leftarrow \big(a + b\,XX^T + c\,(XX^T)^2\big)\,X$$

    Five Polar Express iterations take singular values from $0.001\,\|D\|$ upward to within 0.15 of
    1. A singular value of 0 stays 0. Matrices of one shape share each batched product.

    Args:
        coefficients: `"polar_express"` (Amsel et al. 2025), `"newton_schulz"` (Jordan et al. 2024),
            one $(a, b, c)$, or one for each iteration.
        iteration_count: The number of iterations.
        scale: A function `(fan_in, fan_out) -> factor` for the result.
        eps: $\varepsilon$.
        normalization: The norm: `"frobenius"`, `"spectral"`, `"schatten"` (order 4), or `"aol"`,
            which scales each row.
        dual_scale: Whether to multiply the result by its inner product with $D$.
        keep_norm: Whether to give the result the Frobenius norm of $D$.
        dtype: That of the iterations. By default float32 weights use bfloat16 on a GPU or TPU,
            whose error is far below the iteration's own, and all else uses its working dtype.
        skip_on_cpu: A function from the direction, of which it may read paths and shapes, to
            whether a step compiled for CPU leaves it unchanged.
        kinds: The roles to orthogonalize. Other leaves pass through.
        roles: Overrides of the inferred roles, as in `describe_params`.

    Examples:
        >>> opt = optax.chain(gx.orthogonalize(iteration_count=8), gx.lr_schedule(1.0))
        >>> grad = jnp.array([[3.0, 0.0], [0.0, -0.1]])
        >>> print(jnp.diag(opt.update(grad, opt.init(grad))[0]).round(1))
        [-1. 1.]
    """
    check_count(iteration_count=iteration_count)
    check_nonnegative.constant(eps=eps)
    if normalization not in polar.NORMALIZATIONS:
        raise ValueError(f"normalization must be in {polar.NORMALIZATIONS}, got {normalization!r}")
    table = polar.resolve_coefficients(coefficients, iteration_count)
    dtype = None if dtype is None else jnp.dtype(dtype)

    def orthogonalize_stack(d: jax.Array) -> jax.Array:
        x = polar.compute_polar_factor(d, table, normalization, dtype, trees.cast_constant(eps, d))
        if dual_scale:
            x = x * (d.conj() * x).sum((-2, -1), keepdims=True)
        if keep_norm:
            x = polar.match_norm(x, d)
        return x if scale is None else x * trees.cast_constant(scale(*d.shape[-2:]), d)

    def orthogonalize_on_accelerators(d: jax.Array) -> jax.Array:
        return jax.lax.platform_dependent(d, cpu=lambda d: d, default=orthogonalize_stack)

    def update(context: UpdateContext) -> UpdateContext:
        direction = context.get_direction()
        require_whole_arrays("orthogonalize", direction)
        plans = stacking.plan_stacks(direction, infer_roles(direction, roles), kinds)
        is_skipped = skip_on_cpu is not None and skip_on_cpu(direction)
        function = orthogonalize_on_accelerators if is_skipped else orthogonalize_stack
        return context.write_direction(
            stacking.map_matrices(function, plans, direction, cache=context.stack_cache)
        )

    return make_stateless_stage("orthogonalize", update)


@injectable
def normalize_rows(
    decay: ScalarOrSchedule = 0.95, eps: Scalar = 1e-8, *, roles: Any = None
) -> Transformation:
    r"""Give each output neuron of a matrix the same step size, as in NorMuon (Li et al. 2025).

    $$v_j \leftarrow \gamma v_j + (1 - \gamma) \operatorname{mean}_i D_{ij}^2, \qquad
      D_{ij} \leftarrow c\,D_{ij} / (\sqrt{v_j} + \varepsilon)$$

    $i$ runs over the fan-in, and $c$ keeps the matrix's norm. It follows `orthogonalize`.

    Examples:
        >>> opt = optax.chain(gx.normalize_rows(), gx.lr_schedule(1.0))
        >>> grad = jnp.array([[1.0, 7.0]])
        >>> print(*opt.update(grad, opt.init(grad))[0][0])
        -5.000 -5.000
    """
    check_decay(decay=decay)
    check_nonnegative.constant(eps=eps)

    def compute_mean_square(x: jax.Array, role: ParamRole) -> jax.Array:
        if role.kind != "matrix":
            return jnp.zeros([], x.real.dtype)
        return trees.abs_sq(x).mean(role.fan_in_axes, keepdims=True)

    def init_rows(weights: Tree) -> Tree:
        mean_squares = jax.tree.map(compute_mean_square, weights, infer_roles(weights, roles))
        return sharding.zeros_like(mean_squares)

    def update(context: UpdateContext, state: StateAccessor) -> UpdateContext:
        direction = context.get_direction()
        require_whole_arrays("normalize_rows", direction)
        leaf_roles, epsilon = infer_roles(direction, roles), state.get_hyperparameter(eps)
        mean_squares = jax.tree.map(compute_mean_square, direction, leaf_roles)

        def normalize_leaf(d: jax.Array, mean_square: jax.Array, v: jax.Array, role: Any) -> Any:
            if role.kind != "matrix":
                return d
            w, axes = invert_root(v, 0.0, epsilon), role.fan_out_axes
            before, after = (x.sum(axes, keepdims=True) for x in (mean_square, mean_square * w * w))
            return d * (w * sqrt(tree_math.divide_safely(before, after, 0)))

        v = state.update_average("row_nu", decay, mean_squares)
        return context.write_direction(
            jax.tree.map(normalize_leaf, direction, mean_squares, v, leaf_roles)
        )

    return make_stage("normalize_rows", update, RowMomentState(LeafArray(init_rows)))
