"""The schedule-free presets against optax's."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests.helpers import START, assert_close, compute_quadratic, run_optimizer


@pytest.mark.parametrize("name", ["schedule_free_sgd", "schedule_free_adamw"])
@pytest.mark.parametrize("options", [{}, {"warmup_steps": 8, "b1": 0.75, "weight_decay": 0.1}])
def test_the_averages_and_the_signature_are_those_of_optax(name, options, x64):
    factories = getattr(gx, name), getattr(optax.contrib, name)
    actual, expected = (
        run_optimizer(make(0.125, **options), compute_quadratic, START, 30) for make in factories
    )
    assert_close(actual, expected, 1e-10)
    ours, theirs = (
        [(x.name, x.default) for x in inspect.signature(make).parameters.values()]
        for make in factories
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("state_dtype", [jnp.bfloat16, jnp.int8])
def test_bfloat16_weights_and_compact_state_reach_the_loss_of_float32(state_dtype):
    p = gx.problems.softmax_regression()

    def train(optimizer, dtype):
        params = optax.tree.cast(p.params, dtype)
        result = gx.fit(p.loss, params, p.data, optimizer, epochs=60, batch_size=32)
        return p.value(jax.tree.map(jnp.float32, result.params))

    actual = train(gx.schedule_free_adamw(0.02, state_dtype=state_dtype), jnp.bfloat16)
    expected = train(optax.contrib.schedule_free_adamw(0.02), jnp.float32)
    np.testing.assert_allclose(actual, expected, rtol=0.01)


@pytest.mark.parametrize("stage", [gx.heavy_ball(), gx.proximal(lambda x, _: x)])
def test_a_stage_that_needs_the_iterate_raises(stage):
    optimizer = optax.chain(gx.schedule_free_average(), stage, gx.lr_schedule(0.1))
    with pytest.raises(ValueError, match="remove one of the two"):
        optimizer.update(1.0, optimizer.init(0.0), 0.0)


def test_a_transform_after_the_average_raises_and_a_partition_freezes():
    params, labels = {"a": 1.0, "frozen": 1.0}, {"a": False, "frozen": True}
    chained = optax.chain(gx.schedule_free_sgd(0.1), optax.freeze(labels))
    with pytest.raises(ValueError, match=r"optax\.partition"):
        gx.eval_params(params, chained.init(params))
    groups = {False: gx.schedule_free_sgd(0.1), True: optax.set_to_zero()}
    optimizer = optax.partition(groups, labels)
    updates, state = optimizer.update(params, optimizer.init(params), params)
    actual = gx.eval_params(optax.apply_updates(params, updates), state)
    assert actual == pytest.approx({"a": 0.9, "frozen": 1.0})
