"""The polar factor UVᵀ of a stack of matrices, by odd quintic iterations."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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
NORMALIZATIONS = ("frobenius", "spectral", "schatten", "aol")


def resolve_coefficients(coefficients: Any, iteration_count: int) -> Coefficients:
    """One (a, b, c) for each iteration, from a name, one triple, or a table of triples."""
    if isinstance(coefficients, str) and coefficients == "polar_express":
        table = np.array(_POLAR_EXPRESS)
        table[:-1] /= _SAFETY_FACTOR ** np.array([1, 3, 5])
    elif isinstance(coefficients, str):
        table = np.array([NEWTON_SCHULZ] if coefficients == "newton_schulz" else [])
    else:
        table = np.atleast_2d(np.asarray(coefficients, float))
    if table.ndim != 2 or table.shape[1] != 3:
        raise ValueError(
            'coefficients must be "polar_express", "newton_schulz", one (a, b, c), or one for each '
            f"iteration, got {coefficients!r}"
        )
    return tuple(tuple(table[min(i, len(table) - 1)].tolist()) for i in range(iteration_count))


def multiply(a: jax.Array, b: jax.Array, precision: str = "highest") -> jax.Array:
    """a @ b. `precision` applies to float32 and wider; 16-bit operands multiply exactly anyway."""
    return jnp.matmul(a, b, precision=precision if a.dtype.itemsize > 2 else "default")


def adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


def scale_to_unit_max(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each matrix over its largest magnitude, which keeps squares in range, and that divisor."""
    largest = jnp.abs(x).max((-2, -1), keepdims=True)
    largest = jnp.where(largest == 0, 1, largest)
    return x / largest, largest


def _compute_gram(x: jax.Array) -> jax.Array:
    """The smaller of XXᵀ and XᵀX."""
    return multiply(adjoint(x), x) if x.shape[-2] > x.shape[-1] else multiply(x, adjoint(x))


def _compute_root(squares: jax.Array) -> jax.Array:
    """The square root, with 1 for 0 so that it can divide."""
    return jnp.sqrt(jnp.where(squares == 0, 1, squares))


def _compute_frobenius(x: jax.Array) -> jax.Array:
    return _compute_root((x * x.conj()).real.sum((-2, -1), keepdims=True))


def match_norm(x: jax.Array, source: jax.Array) -> jax.Array:
    """Each polar factor `x` with the Frobenius norm of its `source`."""
    source, largest = scale_to_unit_max(source)
    return x * (largest * (_compute_frobenius(source) / _compute_frobenius(x))).astype(x.dtype)


def _bound_singular_values(x: jax.Array, normalization: str, eps: Any) -> jax.Array:
    """Scale each matrix so that its singular values are at most 1."""
    x, largest = scale_to_unit_max(x)
    if normalization == "frobenius":
        norm = _compute_frobenius(x) + eps / largest
    elif normalization == "spectral":
        norm = jnp.maximum(jnp.linalg.norm(x, 2, (-2, -1), keepdims=True), 1) + eps / largest
    elif normalization == "schatten":
        norm = _compute_root(jnp.maximum(_compute_frobenius(_compute_gram(x)), eps / largest**2))
    else:
        sums = jnp.abs(_compute_gram(x)).sum(-2 if x.shape[-2] > x.shape[-1] else -1, keepdims=True)
        norm = _compute_root(jnp.maximum(sums, eps / largest**2))
    return x * (1 / norm)


def _split_into_segments(coefficients: Coefficients, x: jax.Array) -> list[Coefficients]:
    """Runs of iterations that update the Gram matrix in place of recomputing it from X.

    That takes fewer operations from an aspect ratio of 1.5. Each iteration multiplies the Gram
    matrix's rounding error by a², so a run ends before that error reaches 0.15.
    """
    is_cheaper = max(x.shape[-2:]) > 1.5 * min(x.shape[-2:])
    max_growth = min(0.15 / float(jnp.finfo(x.dtype).eps), 1e6) if is_cheaper else 0
    segments: list[Coefficients] = []
    for row in coefficients:
        if segments and math.prod(a * a for a, _, _ in segments[-1]) < max_growth:
            segments[-1] += (row,)
        else:
            segments.append((row,))
    return segments


def _iterate(x: jax.Array, coefficients: Coefficients, dtype: Any) -> jax.Array:
    """X ← (a + b·XXᵀ + c·(XXᵀ)²) X for each row of `coefficients`, in `dtype`."""
    y, is_tall = x.astype(dtype), x.shape[-2] > x.shape[-1]
    identity = jnp.eye(min(x.shape[-2:]), dtype=x.dtype)[None]
    for segment in _split_into_segments(coefficients, y):
        gram, product = _compute_gram(y), None
        for index, (a, b, c) in enumerate(segment):
            # In the dtype of x, since bfloat16 would round the coefficients.
            linear, quadratic = gram.astype(x.dtype), multiply(gram, gram).astype(x.dtype)
            factor = (a * identity + b * linear + c * quadratic).astype(dtype)
            product = factor if product is None else multiply(factor, product)
            if index < len(segment) - 1:
                gram = multiply(multiply(factor, gram), adjoint(factor))
        assert product is not None
        y = multiply(y, adjoint(product)) if is_tall else multiply(product, y)
    return y.astype(x.dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def compute_polar_factor(
    x: jax.Array, coefficients: Coefficients, normalization: str, dtype: Any, eps: Any
) -> jax.Array:
    """About UVᵀ for each X = UΣVᵀ. A `dtype` of None is bfloat16 for float32 on accelerators."""
    x, iterate = (
        _bound_singular_values(x, normalization, eps),
        functools.partial(_iterate, coefficients=coefficients),
    )
    if jnp.iscomplexobj(x) or (dtype is None and x.dtype != jnp.float32):
        return iterate(x, dtype=x.dtype)
    if dtype is not None:
        return iterate(x, dtype=dtype)
    return jax.lax.platform_dependent(
        x,
        cpu=functools.partial(iterate, dtype=x.dtype),
        default=functools.partial(iterate, dtype=jnp.bfloat16),
    )
