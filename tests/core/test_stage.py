"""What a user's stage gets from `make_stage`."""

import copy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests.custom_stage import make_custom_optimizer
from tests.helpers import apply_gradients, assert_close

GRADS = np.random.default_rng(0).normal(1, 1, (300, 1024)).astype(np.float32)


def run_literal_two_speed():
    fast = slow = weight = 0
    for g in GRADS:
        fast, slow = 0.5 * fast + 0.5 * g, 0.9 * slow + 0.1 * g
        weight = weight - 0.01 * (fast + slow)
    return weight


@pytest.mark.parametrize(
    ("state_dtype", "tolerance"), [(None, 1e-5), ("bfloat16", 4e-3), ("int8", 0.06)]
)
def test_a_custom_stage_gets_compact_state_policies_and_diagnostics(state_dtype, tolerance):
    optimizer = make_custom_optimizer(0.04, state_dtype, lambda k, alpha0, params, grad: alpha0 / 4)
    params, state = apply_gradients(optimizer, 0 * GRADS[0], GRADS)
    np.testing.assert_allclose(params, run_literal_two_speed(), rtol=tolerance)
    assert jax.tree.leaves(optax.tree.get(state, "slow"))[0].dtype == (state_dtype or "float32")
    assert gx.diagnostics(state) == {"step": 300, "learning_rate": np.float32(0.01)}


class TestDirectionTransforms(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_they_apply_in_order_before_decay_and_momentum(self):
        optimizer = optax.chain(
            gx.heavy_ball(0.5),
            gx.decoupled_weight_decay(0.5),
            gx.ema_first_moment(0.5),
            gx.map_direction(lambda x: x - 3),
            gx.map_direction(jnp.sign),
            gx.lr_schedule(0.25),
        )
        update, weight = self.variant(optimizer.update), jnp.float32(4)
        first, state = update(jnp.float32(4), optimizer.init(weight), weight)
        second, _ = update(jnp.float32(8), state, weight)
        assert (first, second) == (-0.25 * (-1 + 2), -0.25 * (1 + 2) + 0.5 * first)


@pytest.mark.parametrize(
    "copy_state", [lambda x: jax.tree.map(jnp.copy, x), copy.copy, copy.deepcopy]
)
def test_copying_the_state_of_heavy_ball_before_it_is_complete_never_loses_momentum(copy_state):
    stage = gx.heavy_ball(0.9)

    def update(*args, **kwargs):
        context, state = stage.update(*args, **kwargs)
        return context, copy_state(state)

    optimizer = optax.chain(gx.extend.Transformation(stage.init, update), gx.lr_schedule(0.1))

    def compute_third_update():
        state = optimizer.init(0.0)
        for _ in range(3):
            updates, state = optimizer.update(1.0, state)
        return updates

    if copy_state is copy.copy:  # A shallow copy shares the slot.
        assert_close(compute_third_update(), -0.271, 1e-6)
    else:
        with pytest.raises(ValueError, match="copied before lr_schedule"):
            compute_third_update()


def test_a_stage_that_returns_nothing_raises():
    stage = gx.extend.make_stage("forgetful", lambda context, state: None)
    with pytest.raises(TypeError, match=r"forgetful returned None: return context\.write"):
        stage.update(1.0, stage.init(1.0))


def test_init_accepts_abstract_params_and_gives_arrays():
    params = {"w": jnp.ones((2, 3), jnp.bfloat16), "step": jnp.int32(1)}
    for optimizer in gx.adam(0.1), gx.nesterov(0.1), gx.ema_first_moment(), gx.muon(0.1):
        chex.assert_trees_all_equal(
            optimizer.init(jax.eval_shape(lambda: params)), optimizer.init(params)
        )


def test_cautious_follows_its_formula_and_propagates_nan(x64):
    grads, m, expected = GRADS[:20, :8] - np.float64(1), 0, 0
    for g in grads:
        m = 0.8 * m + 0.2 * g
        expected = expected - m * (m * g > 0)
    optimizer = optax.chain(gx.ema_first_moment(0.8), gx.cautious(), gx.lr_schedule(1.0))
    assert_close(apply_gradients(optimizer, 0 * grads[0], grads)[0], expected)
    assert np.isnan(apply_gradients(optimizer, 0.0, np.array([np.nan]))[0])
