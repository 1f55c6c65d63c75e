"""The polar factor UVᵀ of a stack of matrices, by odd quintic iterations."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.extend import abs_sq
from gsgd_optax.stages.linalg.products import adjoint, multiply, scale_to_unit_max

Coefficients = tuple[tuple[float, float, float], ...]

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al. 2024.
# Amsel et al. 2025, for singular values from 1e-3. The last row is the classical iteration.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
_SAFETY_FACTOR = 1.01  # Keeps a singular value that was rounded up inside the next row's range.
# From modded-nanogpt's optimization track, for X / (1.05·√‖XXᵀ‖_F): four rows do the work of five.
_SCHATTEN_EXPRESS = (
    (7.775017 / 1.05, -20.195651 / 1.05**3, 13.911222 / 1.05**5),
    (3.840921, -2.729411, 0.496824),
    (3.165287, -2.266876, 0.448736),
    (2.269859, -1.661139, 0.428899),
    _POLAR_EXPRESS[-1],
)
_NAMED_TABLES = {"newton_schulz": [NEWTON_SCHULZ], "schatten_express": _SCHATTEN_EXPRESS}
NORMALIZATIONS = ("frobenius", "clamped_frobenius", "spectral", "schatten", "aol")


def resolve_coefficients(coefficients: Any, iteration_count: int) -> Coefficients:
    """One (a, b, c) for each iteration, from a name, one triple, or a table of triples."""
    if isinstance(coefficients, str) and coefficients == "polar_express":
        table = np.array(_POLAR_EXPRESS)
        table[:-1] /= _SAFETY_FACTOR ** np.array([1, 3, 5])
    elif isinstance(coefficients, str):
        table = np.array(_NAMED_TABLES.get(coefficients, []))
    else:
        table = np.atleast_2d(np.asarray(coefficients, float))
    if table.ndim != 2 or table.shape[1] != 3:
        raise ValueError(
            f"coefficients must be one of {['polar_express', *_NAMED_TABLES]}, one (a, b, c), or "
            f"one for each iteration, got {coefficients!r}"
        )
    return tuple(tuple(table[min(i, len(table) - 1)].tolist()) for i in range(iteration_count))


def _compute_gram(x: jax.Array) -> jax.Array:
    """The smaller of XXᵀ and XᵀX."""
    return multiply(adjoint(x), x) if x.shape[-2] > x.shape[-1] else multiply(x, adjoint(x))


def _compute_root(squares: jax.Array) -> jax.Array:
    """The square root, with 1 for 0 so that it can divide."""
    return jnp.sqrt(jnp.where(squares == 0, 1, squares))


def _compute_frobenius(x: jax.Array) -> jax.Array:
    return _compute_root(abs_sq(x).sum((-2, -1), keepdims=True))


def _divide_by_square(eps: Any, unit: jax.Array) -> jax.Array:
    """The square underflows once a matrix's momentum has decayed, and `eps` may be 0."""
    return eps / jnp.maximum(unit**2, jnp.finfo(unit.dtype).tiny)


def _measure_norm(x: jax.Array, gram: jax.Array, normalization: str, eps: Any, unit: Any) -> Any:
    """A bound on the singular values of X, which is D / `unit`, from its Gram matrix."""
    if normalization == "schatten":
        return _compute_root(jnp.maximum(_compute_frobenius(gram), _divide_by_square(eps, unit)))
    if normalization == "clamped_frobenius":
        return jnp.maximum(_compute_root(_compute_trace(gram)), eps / unit)
    if normalization == "spectral":
        return jnp.maximum(jnp.linalg.norm(x, 2, (-2, -1), keepdims=True), 1e-10) + eps / unit
    return _compute_root(_compute_trace(gram)) + eps / unit if normalization == "frobenius" else 1


def _compute_trace(gram: jax.Array) -> jax.Array:
    return jnp.trace(gram.real, axis1=-2, axis2=-1)[:, None, None]


def _split_into_segments(coefficients: Coefficients, x: jax.Array) -> list[Coefficients]:
    """Runs of iterations that update the Gram matrix in place of recomputing it from X.

    That takes fewer operations from an aspect ratio of 1.5. Each iteration multiplies the Gram
    matrix's rounding error by a², so a run ends before that error reaches 0.1.
    """
    is_cheaper = max(x.shape[-2:]) > 1.5 * min(x.shape[-2:])
    max_growth = min(0.1 / float(jnp.finfo(x.dtype).eps), 1e6) if is_cheaper else 0
    segments: list[Coefficients] = []
    for row in coefficients:
        if segments and math.prod(a * a for a, _, _ in segments[-1]) < max_growth:
            segments[-1] += (row,)
        else:
            segments.append((row,))
    return segments


def _run_iterations(
    d: jax.Array,
    dtype: Any,
    *,
    eps: Any,
    coefficients: Coefficients,
    normalization: str,
    keep_norm: bool,
) -> jax.Array:
    """X ← (a + b·XXᵀ + c·(XXᵀ)²) X for each row of `coefficients`, in `dtype`."""
    (x, unit), is_tall = scale_to_unit_max(d), d.shape[-2] > d.shape[-1]
    if jnp.finfo(dtype).maxexp < 100:  # float16 cannot hold the square of that Gram matrix.
        x, unit = x / _compute_frobenius(x), unit * _compute_frobenius(x)
    y = x.astype(dtype)
    gram = _compute_gram(y)
    input_norm = _compute_root(_compute_trace(gram.astype(d.dtype)))
    if normalization == "aol":
        sums = jnp.abs(gram.astype(d.dtype)).sum(-2 if is_tall else -1, keepdims=True)
        y = (x / _compute_root(jnp.maximum(sums, _divide_by_square(eps, unit)))).astype(dtype)
        gram = _compute_gram(y)
    # The first factor divides X by its norm, which saves a pass over X.
    s = 1 / _measure_norm(x, gram.astype(d.dtype), normalization, eps, unit)
    identity = jnp.eye(gram.shape[-1], dtype=d.dtype)[None]
    for segment_index, segment in enumerate(_split_into_segments(coefficients, y)):
        gram, product = _compute_gram(y) if segment_index else gram, None
        for index, (a, b, c) in enumerate(segment):
            # In the dtype of D, since bfloat16 would round the coefficients.
            linear, quadratic = gram.astype(d.dtype), multiply(gram, gram).astype(d.dtype)
            factor = (a * s * identity + b * s**3 * linear + c * s**5 * quadratic).astype(dtype)
            s = 1
            product = factor if product is None else multiply(factor, product)
            if index < len(segment) - 1:
                gram = multiply(multiply(factor, gram), adjoint(factor))
        assert product is not None
        y = multiply(y, adjoint(product)) if is_tall else multiply(product, y)
    x = y.astype(d.dtype)
    return x * (unit * (input_norm / _compute_frobenius(x))).astype(x.dtype) if keep_norm else x


@functools.partial(jax.jit, static_argnames=("dtype", "coefficients", "normalization", "keep_norm"))
def compute_polar_factor(d: jax.Array, dtype: Any, **options: Any) -> jax.Array:
    """About UVᵀ for each D = UΣVᵀ, with the `options` of `_run_iterations`.

    A `dtype` of None is bfloat16 for float32 on accelerators.
    """
    run_iterations = functools.partial(_run_iterations, d, **options)
    if jnp.iscomplexobj(d) or (dtype is None and d.dtype != jnp.float32):
        return run_iterations(dtype=d.dtype)
    if dtype is not None:
        return run_iterations(dtype=dtype)
    return jax.lax.platform_dependent(
        cpu=lambda: run_iterations(dtype=d.dtype),
        default=lambda: run_iterations(dtype=jnp.bfloat16),
    )
