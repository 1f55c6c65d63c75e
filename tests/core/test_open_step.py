"""Step terms, periodic updates, random keys and Hessian products in a user's stage."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from gsgd_optax.extend import Buffer, FirstMomentState, make_stage, make_stateless_stage
from tests.helpers import (
    HESSIAN,
    START,
    apply_gradients,
    assert_close,
    compute_quadratic,
    run_optimizer,
)


@pytest.mark.parametrize("has_momentum", [True, False])
def test_a_step_term_sees_the_rate_of_the_policy_the_weights_and_the_direction(has_momentum, x64):
    def compute_term(step):
        return -step.learning_rate * step.params * step.direction**2 / (step.count + 1)

    stage = make_stateless_stage(
        "term", lambda context: context.add_step_term(compute_term, has_momentum=has_momentum)
    )
    rate = gx.lr_schedule(0.1, lambda k, alpha0, params, grad: alpha0 / 2)
    optimizer = optax.chain(stage, gx.heavy_ball(0.5), gx.map_direction(jnp.tanh), rate)
    weights, step = START, 0
    for k in range(5):
        d = np.tanh(HESSIAN @ weights)
        term = -0.05 * weights * d**2 / (k + 1)
        step = -0.05 * d + 0.5 * step + has_momentum * term
        weights = weights + step + (not has_momentum) * term
    assert_close(run_optimizer(optimizer, compute_quadratic, START, 5)[-1], weights)


def test_terms_add_up_before_a_prox_that_precedes_them():
    prox = gx.proximal(lambda weights, alpha: weights / 2)
    decays = gx.decoupled_weight_decay(0.25), gx.decoupled_weight_decay(0.5)
    optimizer = optax.chain(prox, *decays, gx.lr_schedule(1.0))
    assert optimizer.update(1.0, optimizer.init(8.0), 8.0)[0] == (8 - 1 - 2 - 4) / 2 - 8


def test_a_stage_does_not_change_the_context_that_it_receives():
    q, correction, rate = gx.ema_second_moment(), gx.variance_correction(), gx.lr_schedule(1.0)
    context, _ = q.update(1.0, q.init(0.0))
    correction.update(context, ())
    with pytest.raises(ValueError, match="writes v but nothing uses it"):
        rate.update(context, rate.init(0.0))
    assert not any(isinstance(x, dict | list | set) for x in vars(context).values())


@pytest.mark.parametrize(("state_dtype", "tolerance"), [(None, 1e-6), (jnp.int8, 0.15)])
def test_update_every_writes_only_on_its_steps(state_dtype, tolerance):
    def update(context, state):
        state.update_every(3, lambda: state.update_average("mu", 0.5, context.g))
        return context.write(m=state.get_value("mu"))

    stage = make_stage("slow", update, FirstMomentState(Buffer()), state_dtype=state_dtype)
    grads = np.float32([8, 1, 1, 16, 1])
    weight, _ = apply_gradients(optax.chain(stage, gx.lr_schedule(1.0)), 0.0, grads)
    assert_close(weight, -(3 * 4 + 2 * 10), tolerance)


def test_the_key_differs_between_steps_and_not_between_replicas():
    def update(context, state):
        return context.write(m=context.g + jax.random.normal(state.make_key()))

    optimizer = optax.chain(make_stage("noise", update), gx.lr_schedule(1.0))

    def compute_updates(grad):
        first, state = optimizer.update(grad, optimizer.init(grad))
        return first, optimizer.update(grad, state)[0]

    first, second = map(np.asarray, jax.pmap(compute_updates)(jnp.zeros(jax.device_count())))
    assert len(set(first)) == len(set(second)) == 1
    assert first[0] != second[0]


def test_the_hessian_product_holds_the_other_groups_fixed_and_needs_value_fn(x64):
    stage = make_stateless_stage("h", lambda c: c.write(m=c.multiply_hessian(c.g)))
    groups = {"x": optax.chain(stage, gx.lr_schedule(1.0)), "scale": optax.set_to_zero()}
    optimizer = optax.partition(groups, {"x": "x", "scale": "scale"})
    params = {"x": START, "scale": 3.0}
    arguments = params, optimizer.init(params), params
    updates, _ = optimizer.update(
        *arguments, grad_point=params, value_fn=lambda p: p["scale"] * compute_quadratic(p["x"])
    )
    assert_close(updates["x"], -3 * HESSIAN @ START)
    with pytest.raises(ValueError, match="h needs value_fn"):
        optimizer.update(*arguments)


def test_static_arguments_are_declared_and_not_inferred_from_a_suffix():
    @gx.extend.injectable(static=["transform"])
    def make_optimizer(step_size=0.1, transform=jnp.sign):
        return optax.chain(gx.map_direction(transform), gx.lr_schedule(step_size))

    optimizer = optax.inject_hyperparams(make_optimizer)()
    state = optimizer.init(0.0)
    assert state.hyperparams.keys() == {"step_size"}
    state.hyperparams["step_size"] = jnp.float32(0.5)
    assert optimizer.update(3.0, state, 0.0)[0] == -0.5
    with pytest.raises(ValueError, match="static must be a list of names from"):
        gx.extend.injectable(static=["size"])(make_optimizer)


def test_get_eval_params_receives_and_returns_jax_key_paths():
    class DoublingState(collections.namedtuple("DoublingState", ["factor"])):
        def get_eval_params(self, weights):
            assert list(weights) == [keys for keys, _ in jax.tree.leaves_with_path(params)]
            return {keys: self.factor * x for keys, x in weights.items() if keys[0].key == "b"}

    params = {"a": 1.0, "b": [3.0]}
    assert gx.eval_params(params, DoublingState(2)) == {"a": 1.0, "b": [6.0]}
