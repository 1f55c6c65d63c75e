"""`orthogonalize` against an SVD, and `normalize_rows` against its formula."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests.helpers import apply_gradients, assert_close


def orthogonalize(matrices, **options):
    optimizer = optax.chain(gx.orthogonalize(**options), gx.combine_moments())
    updates = jax.jit(optimizer.update)(matrices, optimizer.init(matrices))[0]
    return jax.tree.map(np.asarray, updates)


def make_matrix(shape, singular_values, dtype=np.float32):
    """A matrix, and its singular vectors U and Vᴴ."""
    rng = np.random.default_rng(0)
    noise = rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype is np.complex64 else 0)
    u, _, vh = np.linalg.svd(noise, full_matrices=False)
    return (u * singular_values @ vh).astype(dtype), u, vh


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    ("coefficients", "smallest", "low", "high"),
    [("polar_express", 3e-3, 0.8, 1.2), ("newton_schulz", 1e-2, 0.65, 1.25)],
)
def test_singular_values_approach_one_along_the_same_vectors(
    coefficients, smallest, low, high, dtype
):
    cases = [
        make_matrix(x, np.geomspace(1, smallest, 32)) for x in ((32, 32), (32, 200), (900, 32))
    ]
    results = orthogonalize([case[0] for case in cases], coefficients=coefficients, dtype=dtype)
    for result, (_, u, vh) in zip(results, cases, strict=True):
        singular_values = np.linalg.svd(result, compute_uv=False)
        assert low < singular_values.min() <= singular_values.max() < high
        assert np.diag(u.T @ result @ vh.T).min() > low - 0.1


@pytest.mark.parametrize(
    "options",
    [{}, {"coefficients": "schatten_express", "iteration_count": 4, "normalization": "schatten"}],
)
def test_bfloat16_rounding_lets_no_singular_value_overshoot(options):
    u, _, vh = np.linalg.svd(
        np.random.default_rng(0).normal(size=(200, 32, 200)), full_matrices=False
    )
    result = orthogonalize(u * np.geomspace(1, 3e-3, 32) @ vh, dtype=jnp.bfloat16, **options)
    singular_values = np.linalg.svd(result, compute_uv=False)
    assert 0.8 < singular_values[:, :24].min() <= singular_values.max() < 1.25


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_more_iterations_converge_to_the_polar_factor_at_any_scale(dtype):
    for shape in (6, 20), (20, 6):
        matrix, u, vh = make_matrix(shape, np.geomspace(1, 0.03, 6), dtype)
        stack = np.stack([matrix * scale for scale in (1e-30, 1.0, 1e30)])
        result = orthogonalize(stack, iteration_count=10, dtype=jnp.float32)
        assert_close(result, np.stack([u @ vh] * 3), 1e-3)


@pytest.mark.parametrize("normalization", ["schatten", "aol"])
def test_a_decayed_momentum_whose_square_underflows_gives_the_same_result(normalization):
    matrix, _, _ = make_matrix((6, 20), np.geomspace(1, 0.1, 6))
    tiny, usual = orthogonalize(np.stack([1e-25 * matrix, matrix]), normalization=normalization)
    assert_close(tiny, usual, 1e-3)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 1), (16, 16), (16, 64), (20_000, 4)])
def test_zero_and_rank_one_matrices_give_bounded_updates(shape, dtype):
    matrix, u, vh = make_matrix(shape, np.eye(1, min(shape))[0])
    zero, result = orthogonalize([0 * matrix, matrix], dtype=dtype)
    assert not zero.any()
    assert 0.8 < u[:, 0] @ result @ vh[0] <= np.linalg.norm(result, 2) + 1e-5 < 1.2
    if dtype == jnp.float32:
        assert np.linalg.svd(result, compute_uv=False)[1:].max(initial=0) < 0.01


def test_accelerators_iterate_in_bfloat16_and_the_cpu_in_float32():
    optimizer, x = optax.chain(gx.orthogonalize(), gx.combine_moments()), jnp.ones((4, 4))
    for platform in ("cpu", "cuda", "tpu"):
        exported = jax.export.export(jax.jit(optimizer.update), platforms=[platform])
        assert ("bf16" in exported(x, optimizer.init(x)).mlir_module()) == (platform != "cpu")


def test_normalize_rows_follows_normuon(x64):
    grads = np.random.default_rng(0).normal(size=(10, 5, 3)) * [1, 10, 0]
    expected = v = 0
    for g in grads:
        v = 0.9 * v + 0.1 * np.mean(g**2, 0)
        normalized = g / (np.sqrt(v) + 1e-3)
        expected = expected - normalized * np.linalg.norm(g) / np.linalg.norm(normalized)
    optimizer = optax.chain(gx.normalize_rows(0.9, 1e-3), gx.lr_schedule(1.0))
    params = {"kernel": np.zeros((5, 3)), "weight": np.zeros((3, 5)), "bias": np.zeros(3)}
    actual = apply_gradients(
        optimizer, params, {"kernel": grads, "weight": grads.mT, "bias": grads[:, 0]}
    )[0]
    assert_close(actual, {"kernel": expected, "weight": expected.T, "bias": -grads[:, 0].sum(0)})


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1.0, 1e30])
def test_keep_norm_gives_the_polar_factor_the_norm_of_the_direction(scale):
    matrix, u, vh = make_matrix((2, 9), np.array([7.0, 1.0]))
    result = orthogonalize(scale * matrix, iteration_count=8, keep_norm=True, dtype=jnp.float32)
    np.testing.assert_allclose(result, 5 * scale * u @ vh, atol=1e-3 * scale)
