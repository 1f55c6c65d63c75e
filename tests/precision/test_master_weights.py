"""16-bit weights and their remainders."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests.catalog import make_five_stages
from tests.helpers import apply_gradients, assert_identical, repeat_step

BF16, F16 = jnp.bfloat16, jnp.float16


@pytest.mark.parametrize(
    "optimizer",
    [
        gx.sgd(1e-3),
        gx.master_weights(optax.sgd(1e-3)),
        gx.master_weights(optax.chain(gx.sgd(1e-2), optax.scale(0.1))),
    ],
)
def test_a_bfloat16_weight_takes_steps_below_its_resolution(optimizer):
    assert abs(repeat_step(optimizer, BF16(1), BF16(1), 1000)[0]) < 0.01


@pytest.mark.parametrize(
    ("eps", "grad", "expected"), [(1e-4, 1e-3, -0.000909), (1e-4, 3000, -0.001), (1e-8, 0, 0)]
)
def test_float16_adam_takes_the_right_first_step(eps, grad, expected):
    weight, _ = repeat_step(gx.adam(1e-3, eps=eps), F16(0), F16(grad), 1)
    np.testing.assert_allclose(float(weight), expected, rtol=2e-3)


def test_tiny_updates_from_float16_gradients_are_applied():
    np.testing.assert_allclose(
        repeat_step(gx.sgd(1e-6), jnp.float32(0), F16(2**-10), 1)[0], -1e-6 / 1024, rtol=1e-6
    )
    np.testing.assert_allclose(
        float(repeat_step(gx.sgd(1e-8), F16(0), F16(1), 1000)[0]), -1e-5, rtol=0.01
    )


def test_inject_hyperparams_over_bfloat16_is_right_or_names_the_fix():
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        optax.inject_hyperparams(gx.adam)(0.125).init(BF16(0))
    for optimizer in (
        optax.inject_hyperparams(gx.adam, hyperparam_dtype=jnp.float32)(0.125),
        gx.master_weights(optax.inject_hyperparams(gx.adam)(0.125)),
    ):
        assert repeat_step(optimizer, BF16(0), BF16(1), 4)[0] == -0.5


def test_without_16_bit_leaves_master_weights_adds_no_state():
    assert_identical(gx.master_weights(optax.adam(0.1)).init(1.0), optax.adam(0.1).init(1.0))
    with pytest.raises(ValueError, match="call init on the 16-bit params"):
        gx.sgd(0.1).update(BF16(1), gx.sgd(0.1).init(1.0), BF16(1))


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_derivative_through_16_bit_weights_is_the_true_one(dtype):
    slope = jax.grad(
        lambda rate: repeat_step(gx.sgd(rate), dtype(0), dtype(2), 10)[0].astype(float)
    )
    assert slope(1e-6) == -20


for_each_width = pytest.mark.parametrize("residual_bits", [16, 8, 0])
for_each_dtype = pytest.mark.parametrize("dtype", [BF16, F16])


def test_the_five_stage_chain_trains_bfloat16_weights_with_no_wrapper():
    actual, expected = (
        repeat_step(make_five_stages(1e-4), dtype(1), dtype(1), 1000)[0]
        for dtype in (BF16, jnp.float32)
    )
    assert expected < 0.7
    assert actual == expected.astype(BF16)


def test_a_bfloat16_weight_with_16_more_bits_is_exactly_a_float32():
    rng = np.random.default_rng(0)
    start = (rng.choice([-1, 1], 512) * 2.0 ** rng.integers(-20, 20, 512)).astype(np.float32)
    grads = (start * rng.normal(0, 1, (200, 512)) * np.geomspace(1e-8, 1e-2, 200)[:, None]).astype(
        BF16
    )
    expected = start
    for g in grads:
        expected = expected - g.astype(np.float32)
    weight, state = apply_gradients(gx.sgd(1.0), start.astype(BF16), grads)
    bits = np.asarray(weight, np.float32).view(np.int32) + np.asarray(state.remainder)
    np.testing.assert_array_equal(bits.view(np.float32), expected)


@for_each_width
@for_each_dtype
def test_10_000_updates_far_below_one_ulp_add_up(dtype, residual_bits):
    """Up and down through a change of exponent, from zero, and from a subnormal weight."""
    info = jnp.finfo(dtype)
    starts = np.array([1 - 4 * float(info.eps), 1, -1, 0, float(info.smallest_subnormal) * 3])
    step = 2.0 ** -(info.nmant + 8)
    steps = np.array([step, -step, step, 2.0**-30, -(2.0**-30)])
    weights = jnp.asarray(np.tile(starts, (400, 1)), dtype)
    grads = jnp.asarray(np.tile(-steps, (400, 1)), jnp.float32)
    final = repeat_step(gx.sgd(1.0, residual_bits=residual_bits), weights, grads, 10_000)[0]
    moves = np.asarray(final, np.float64).mean(0) - starts
    np.testing.assert_allclose(moves, 10_000 * steps, rtol=0.03)


@for_each_width
@for_each_dtype
def test_a_stale_remainder_does_not_reach_replaced_weights(dtype, residual_bits):
    optimizer = gx.sgd(1.0, residual_bits=residual_bits)
    weights = jnp.array([0.0, -0.0, 1e-3, 1.0, -2.0, 6e4, -np.inf], dtype)
    state = optimizer.init(weights)
    for sign in (-1, 1):
        extreme = sign * 2 ** max(residual_bits - 1, 0) - (sign > 0)
        stale = state._replace(remainder=jax.tree.map(lambda r, x=extreme: r + x, state.remainder))
        final = repeat_step(optimizer, weights, jnp.zeros_like(weights), 3, stale)[0]
        np.testing.assert_array_equal(np.float32(final), np.float32(weights))


@for_each_width
@for_each_dtype
def test_nan_and_overflow_reach_the_weight(dtype, residual_bits):
    weights, grads = jnp.ones(3, dtype), jnp.array([np.nan, np.inf, -np.inf], dtype)
    final = repeat_step(gx.sgd(1.0, residual_bits=residual_bits), weights, grads, 1)[0]
    np.testing.assert_array_equal(np.float32(final), [np.nan, -np.inf, np.inf])


def test_the_leaves_of_a_donated_step_share_their_temporary_memory_on_cpu():
    optimizer = gx.adamw(0.1)

    def take_step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    with jax.default_device(jax.devices("cpu")[0]):
        params = [jnp.ones((128, 128), jnp.bfloat16)] * 12
        step = jax.jit(take_step, donate_argnums=(0, 1))
        compiled = step.lower(params, optimizer.init(params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * optax.tree.size(params)
