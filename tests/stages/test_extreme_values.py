"""Gradients and decays at the limits of float32."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests.catalog import ALL_OPTIMIZERS
from tests.helpers import apply_gradients, assert_close, read_buffer, repeat_step


def test_debiasing_a_scheduled_decay_gives_the_true_mean():
    moment = gx.ema_first_moment(lambda k: jnp.where(k < 3, 0.5, 0.9999), debias=True)
    assert_close(repeat_step(optax.chain(moment, gx.lr_schedule(1.0)), 0.0, 1.0, 50)[0], -50, 1e-6)


def test_rounding_does_not_feed_back_through_the_momentum_term():
    optimizer = optax.chain(gx.heavy_ball(0.99), gx.lr_schedule(0.001))
    assert_close(apply_gradients(optimizer, 1.0, -np.eye(1, 100_001)[0])[0], 1.1, 1e-5)


@pytest.mark.parametrize("spike", [1e20, 1e37])
@pytest.mark.parametrize(
    "name", ["gsgd", "adam", "nadam", "rmsprop", "adamax", "adabelief", "adadelta", "pytorch.adam"]
)
def test_one_huge_gradient_does_not_freeze_or_displace_the_weight(name, spike):
    optimizer = ALL_OPTIMIZERS[name](0.01)
    weight, state = apply_gradients(optimizer, 0.0, np.array([spike] + [1.0] * 500))
    assert abs(weight) < 501 * 0.01  # No more than the rate a step.
    field = "e_g" if name == "adadelta" else "nu"
    before = read_buffer(state, field)
    assert (
        read_buffer(apply_gradients(optimizer, 0.0, np.ones(10), state)[1], field)
        <= before
        < np.inf
    )


@pytest.mark.parametrize(
    "optimizer",
    [
        gx.rmsprop(1e-3, centered=True),
        gx.rmsprop(1e-3, centered=True, bias_correction=True, eps_in_sqrt=False),
        gx.pytorch.rmsprop(centered=True),
    ],
)
def test_centred_rmsprop_is_finite_on_a_constant_gradient(optimizer):
    grads = jnp.linspace(0.1, 30, 100)
    assert jnp.isfinite(repeat_step(optimizer, grads, grads, 1000)[0]).all()


def test_accumulation_skips_only_the_micro_batch_with_a_nan():
    optimizer = optax.MultiSteps(gx.sgd(1.0), 2, should_skip_update_fn=optax.skip_not_finite)
    assert apply_gradients(optimizer, 0.0, np.array([1, np.nan, 3, 5, 7]))[0] == -8


@pytest.mark.parametrize("name", ["adam", "rmsprop", "adagrad", "adadelta", "adabelief", "adamax"])
def test_an_infinite_gradient_does_not_give_a_finite_step(name):
    assert not np.isfinite(apply_gradients(ALL_OPTIMIZERS[name](0.01), 0.0, np.array([np.inf]))[0])


def test_a_variance_below_the_resolution_of_float32_does_not_divide_by_zero():
    optimizer, grads = gx.pytorch.rmsprop(1.0, 0.5, centered=True), jnp.linspace(0.1, 30, 100)
    params, state = repeat_step(optimizer, grads, grads, 100)
    updates, _ = optimizer.update(grads, state, params)
    assert jnp.abs(updates).max() < 1.01 * np.finfo(np.float32).eps ** -0.5


def test_the_sum_of_squares_stays_finite():
    _, state = apply_gradients(gx.adagrad(0.1), 0.0, np.full(40, 1e37))
    assert 1e38 < read_buffer(state, "sum_of_squares") < np.inf
