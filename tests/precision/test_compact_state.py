"""bfloat16 and int8 state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests.helpers import apply_gradients, read_buffer, repeat_step

BF16, F16 = jnp.bfloat16, jnp.float16


@pytest.mark.parametrize("count", [0, 2**31 - 1], ids=["fresh", "saturated"])
@pytest.mark.parametrize("state_dtype", [None, BF16, jnp.int8])
def test_v_rises_and_decays_without_bias(state_dtype, count):
    optimizer = gx.gsgd(0.0, b1=None, state_dtype=state_dtype)
    ones = jnp.ones((96, 128), BF16)
    state = optax.tree.set(optimizer.init(ones), count=jnp.int32(count))
    _, state = repeat_step(optimizer, ones, ones, 5000, state)
    np.testing.assert_allclose(read_buffer(state, "nu").mean(), 0.9933, rtol=0.01)
    _, state = repeat_step(optimizer, ones, 0 * ones, 5000, state)
    np.testing.assert_allclose(read_buffer(state, "nu").mean(), 0.9933 * 0.999**5000, rtol=0.015)


@pytest.mark.parametrize("state_dtype", [BF16, jnp.int8])
def test_compact_m_is_unbiased_far_below_its_block_maximum(state_dtype):
    grads = jnp.tile(jnp.array([1.0, -0.037, 1.3e-3, -7e-6] * 8), (20_000, 1))
    _, state = repeat_step(gx.gsgd(0.0, b2=None, state_dtype=state_dtype), grads, grads, 60)
    np.testing.assert_allclose(
        read_buffer(state, "mu").reshape(-1, 4).mean(0), grads[0, :4] * (1 - 0.9**60), rtol=0.02
    )


def test_a_small_int8_v_beside_a_large_one_does_not_inflate_the_step():
    grads = jnp.geomspace(1, 1e-12, 32) * jnp.ones((64, 1))
    params, state = repeat_step(
        gx.adam(1.0, eps=1e-20, state_dtype=jnp.int8), 0 * grads, grads, 100
    )
    assert (read_buffer(state, "nu") > 0).all()
    assert jnp.abs(params).max() < 200  # Twice the exact path.
    np.testing.assert_allclose(params[:, :8].mean(0), -100, rtol=0.05)


@pytest.mark.parametrize("state_dtype", [BF16, jnp.int8])
@pytest.mark.parametrize("shape", [(), (5,), (33,), (64, 3), (3, 70, 2)])
def test_compact_state_holds_any_shape_and_scale_and_keeps_nan(state_dtype, shape):
    optimizer = gx.gsgd(0.0, b1=0.0, b2=None, state_dtype=state_dtype)
    stored = jax.jit(lambda g: read_buffer(optimizer.update(g, optimizer.init(g), g)[1], "mu"))
    values = np.random.default_rng(0).choice([-3.3, -1, 0, 0.01, 2.7], shape).astype(np.float32)
    for scale in (1e-30, 1.0, 1e38):
        np.testing.assert_allclose(stored(values * scale), values * scale, rtol=0.125)
    assert np.isnan(stored(values * np.nan)).all()


@pytest.mark.parametrize(("state_dtype", "ratio"), [(BF16, 1.99), (jnp.int8, 3.8)])
def test_compact_state_is_smaller_and_trains_as_well(state_dtype, ratio):
    params = {"w": jnp.ones((768, 100)), "b": jnp.ones(100)}
    expected, actual = (
        sum(x.nbytes for x in jax.tree.leaves(optimizer.init(params)))
        for optimizer in (optax.adam(0.1), gx.adam(0.1, state_dtype=state_dtype))
    )
    assert expected / actual > ratio
    p, rate = gx.problems.softmax_regression(), optax.cosine_decay_schedule(0.02, 400)
    expected, actual = (
        p.value(gx.fit(p.loss, p.params, p.data, optimizer, epochs=25, batch_size=32).params)
        for optimizer in (optax.adam(rate), gx.adam(rate, state_dtype=state_dtype))
    )
    np.testing.assert_allclose(actual, expected, rtol=0.01)


@pytest.mark.parametrize("name", ["adamw", "ademamix", "amsgrad", "adabelief"])
def test_a_spike_neither_clips_int8_moments_nor_stalls_the_weights(name):
    grads = np.random.default_rng(0).normal(1, 1, (300, 16, 256)).astype(np.float32)
    grads[100, :, 0] *= 1e4
    optimizers = [getattr(gx, name)(0.01, state_dtype=dtype) for dtype in (jnp.int8, None)]
    runs = [apply_gradients(x, 0 * grads[0], grads[:101]) for x in optimizers]
    actual, expected = (read_buffer(state, "nu")[:, 0] for _, state in runs)
    np.testing.assert_allclose(actual, expected, rtol=0.13)
    actual, expected = (
        apply_gradients(x, params, grads[101:202], state)[0] - params
        for x, (params, state) in zip(optimizers, runs, strict=True)
    )
    np.testing.assert_allclose(actual[:, 1:].mean(), expected[:, 1:].mean(), rtol=0.1)
    np.testing.assert_allclose(
        np.abs(actual[:, 0]).mean(), np.abs(expected[:, 0]).mean(), rtol=0.15
    )


def test_compact_centred_rmsprop_keeps_a_variance_far_below_the_mean():
    grads = np.random.default_rng(0).normal(1, 0.05, (200, 256)).astype(np.float32)
    actual, expected = (
        apply_gradients(x, 0 * grads[0], grads)[0].mean()
        for x in (
            gx.rmsprop(0.01, centered=True, state_dtype=BF16),
            optax.rmsprop(0.01, centered=True),
        )
    )
    np.testing.assert_allclose(actual, expected, rtol=0.03)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 14),
        ({"state_dtype": BF16}, 10),
        ({"state_dtype": jnp.int8}, 7.1),
        ({"state_dtype": jnp.int8, "residual_bits": 0}, 6.1),
    ],
)
def test_bytes_stored_for_each_bfloat16_weight(options, expected):
    params = jax.ShapeDtypeStruct((50257, 768), BF16)
    optimizer = gx.adamw(0.1, **options)
    for wrapped in (optimizer, gx.master_weights(optax.chain(optax.clip(1.0), optimizer))):
        leaves = jax.tree.leaves((params, params, jax.eval_shape(wrapped.init, params)))
        byte_count = sum(x.size * x.dtype.itemsize for x in leaves)
        assert expected - 0.11 < byte_count / params.size < expected + 0.001


def test_int8_init_draws_no_random_bits_for_the_compiler_to_fold():
    params = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    text = jax.jit(gx.adagrad(0.1, state_dtype=jnp.int8).init).lower(params).as_text()
    assert "iota" not in text
    state = gx.adagrad(0.1, state_dtype=jnp.int8).init(jnp.zeros(64))
    np.testing.assert_allclose(read_buffer(state, "sum_of_squares"), 0.1, rtol=0.0625)


def test_int8_state_regains_its_resolution_after_the_gradients_shrink():
    grads = np.repeat(np.float32([1e6, 1e-3]), [10, 400])[:, None] * np.ones(64, np.float32)
    state = apply_gradients(gx.adam(0.1, b2=0.8, state_dtype=jnp.int8), 0 * grads[0], grads)[1]
    np.testing.assert_allclose(read_buffer(state, "mu"), 1e-3, rtol=0.125)
    np.testing.assert_allclose(read_buffer(state, "nu"), 1e-6, rtol=0.125)


def test_compact_centred_rmsprop_corrects_its_bias_as_optax_does():
    grads = np.random.default_rng(0).normal(1, 1, (10, 256)).astype(np.float32)
    options = {"centered": True, "bias_correction": True, "eps": 0.1}
    actual, expected = (
        apply_gradients(x, 0 * grads[0], grads)[0].mean()
        for x in (gx.rmsprop(0.01, **options, state_dtype=BF16), optax.rmsprop(0.01, **options))
    )
    np.testing.assert_allclose(actual, expected, rtol=0.01)


def test_leaves_share_no_random_bits_for_which_a_gpu_would_merge_their_kernels():
    optimizer, params = gx.sgd(0.1, residual_bits=8), [jnp.ones(4, BF16)] * 3
    equations = jax.make_jaxpr(optimizer.update)(params, optimizer.init(params), params).eqns
    keys = [x.invars for x in equations if x.primitive.name == "optimization_barrier"]
    assert len({word for key in keys for word in key if not word.aval.shape}) == 2 * len(params)
