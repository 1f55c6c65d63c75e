"""`average_params` against literal averages of the iterates."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests import oracles
from tests.helpers import (
    START,
    assert_close,
    compute_gradient,
    compute_quadratic,
    repeat_step,
    run_optimizer,
)


@pytest.mark.parametrize("is_uniform", [False, True])
def test_eval_params_averages_the_iterates_of_a_lookahead_optimizer(is_uniform, x64):
    iterates = oracles.nesterov_velocity(compute_gradient, START, 20, 0.1, 0.9)
    base = 1.0 if is_uniform else 0.8
    expected = [np.average(iterates[:n], 0, base ** np.arange(n)[::-1]) for n in range(1, 21)]
    optimizer = gx.average_params(gx.nesterov(0.1), 0.8)
    if is_uniform:  # The other nesting.
        chain = optax.chain(gx.heavy_ball(0.9), gx.lr_schedule(0.1))
        optimizer = gx.at_lookahead(gx.average_params(chain, lambda k: k / (k + 1)))
    assert_close(run_optimizer(optimizer, compute_quadratic, START, 20), np.array(expected))


def test_the_average_starts_at_the_weights_and_follows_a_later_transform():
    optimizer = optax.chain(gx.average_params(optax.sgd(1.0), 0.5), optax.scale(3.0))
    weights = jnp.array([2.0, -np.inf])
    assert gx.eval_params(weights, optimizer.init(weights)).tolist() == [2, -np.inf]
    final = repeat_step(optimizer, weights, jnp.array([-1.0, 0.0]), 2)
    assert gx.eval_params(*final).tolist() == [(5 + 2 * 8) / 3, -np.inf]


def test_the_average_of_bfloat16_weights_moves_by_less_than_their_resolution():
    optimizer = gx.average_params(gx.sgd(1e-4), lambda k: k / (k + 1))
    average = gx.eval_params(*repeat_step(optimizer, jnp.bfloat16(1), jnp.bfloat16(1), 5000))
    assert (average.dtype, average) == (jnp.bfloat16, 0.75)
