"""Direction transforms on whole matrices: orthogonalization and NorMuon's row normalization."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gsgd_optax.extend import (
    Scalar,
    ScalarOrSchedule,
    Transformation,
    abs_sq,
    cast_constant,
    check_count,
    check_decay,
    check_nonnegative,
    divide_safely,
    injectable,
    make_matrix_stage,
)
from gsgd_optax.stages.linalg import polar
from gsgd_optax.stages.squaring import invert_root, sqrt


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
            `"schatten_express"`, which needs four iterations and `normalization="schatten"`, one
            $(a, b, c)$, or one for each iteration.
        iteration_count: The number of iterations.
        scale: A function `(fan_in, fan_out) -> factor` for the result.
        eps: $\varepsilon$.
        normalization: The norm: `"frobenius"`, `"spectral"`, `"schatten"` (order 4), `"aol"`,
            which scales each row, or `"clamped_frobenius"`, PyTorch's $\max(\|D\|, \varepsilon)$.
        dual_scale: Whether to multiply the result by its inner product with $D$.
        keep_norm: Whether to give the result the Frobenius norm of $D$.
        dtype: That of the iterations. By default float32 weights use bfloat16 on a GPU or TPU,
            whose error is far below the iteration's own, and all else uses its working dtype.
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

    def orthogonalize_stack(d: jax.Array, state: None, eps: Scalar) -> tuple[jax.Array, None]:
        x = polar.compute_polar_factor(
            d, dtype, eps=eps, coefficients=table, normalization=normalization, keep_norm=keep_norm
        )
        if dual_scale:
            product = (d.conj() * x).sum((-2, -1), keepdims=True)
            x = x * (jnp.sign(product) if keep_norm else product)
        return (x if scale is None else x * cast_constant(scale(*d.shape[-2:]), d)), state

    return make_matrix_stage(
        "orthogonalize",
        orthogonalize_stack,
        hyperparameters={"eps": eps},
        kinds=kinds,
        roles=roles,
        dtype=jnp.bfloat16 if dtype in (None, jnp.bfloat16) else None,
    )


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

    def update_stack(d: jax.Array, v: jax.Array, decay: Scalar, eps: Scalar) -> Any:
        mean_squares = abs_sq(d).mean(1, keepdims=True)
        v = decay * v + (1 - decay) * mean_squares
        w = invert_root(v, 0.0, eps)
        before, after = (x.sum(2, keepdims=True) for x in (mean_squares, mean_squares * w * w))
        return d * (w * sqrt(divide_safely(before, after, 0))), v

    return make_matrix_stage(
        "normalize_rows",
        update_stack,
        lambda weights: jnp.zeros_like(weights.real[:, :1]),
        hyperparameters={"decay": decay, "eps": eps},
        roles=roles,
    )
