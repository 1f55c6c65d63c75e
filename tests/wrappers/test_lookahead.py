"""Both lookahead transforms and the accessors."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import gsgd_optax as gx
from tests import oracles
from tests.helpers import (
    START,
    apply_gradients,
    assert_close,
    compute_gradient,
    compute_quadratic,
    run_optimizer,
)


def make_heavy_ball(momentum=0.9, rate=0.1, *stages):
    return optax.chain(gx.heavy_ball(momentum), *stages, gx.lr_schedule(rate))


def run_with_lookahead_gradient(optimizer, steps):
    grad_fn = gx.nesterov_lookahead(
        jax.value_and_grad(lambda x, scale: scale * compute_quadratic(x))
    )

    def scan_body(carry, _):
        params, state = carry
        updates, state = optimizer.update(grad_fn(params, state, 1.0)[1], state, params)
        return (params + updates, state), params + updates

    return jax.lax.scan(scan_body, (START, optimizer.init(START)), length=steps)[1]


def test_both_transforms_equal_the_velocity_form(x64):
    literal = oracles.nesterov_velocity(compute_gradient, START, 50, 0.1, 0.9)
    assert_close(run_with_lookahead_gradient(make_heavy_ball(), 50), literal)
    for optimizer in (
        gx.at_lookahead(make_heavy_ball()),
        gx.nesterov(0.1, 0.9),
        gx.at_lookahead(gx.nesterov(0.1)),
    ):
        assert_close(run_optimizer(optimizer, compute_quadratic, START, 50), literal)


def test_the_point_is_never_looked_ahead_twice(x64):
    points = run_optimizer(optax.sgd(0.1, 0.9, nesterov=True), compute_quadratic, START, 50)
    assert_close(run_with_lookahead_gradient(gx.nesterov(0.1), 50), points)


def soft_threshold(x, alpha):
    return x - x.clip(-0.3 * alpha, 0.3 * alpha)


@pytest.mark.parametrize("prox", [None, soft_threshold])
@pytest.mark.parametrize(
    ("momentum", "beta"),
    [
        (gx.momentum.fista(), oracles.fista),
        (gx.momentum.chambolle_dossal(4), lambda k: (k - 1) / (k + 4)),
        (gx.momentum.sutskever(0.7), lambda k: min(1 - 1 / (2 * (k // 250 + 1)), 0.7)),
        (gx.momentum.strongly_convex(16, 1), lambda k: 0.6),
    ],
)
def test_both_follow_the_literal_loop_with_changing_momentum_rate_and_decay(
    momentum, beta, prox, x64
):
    def rate(k, *_):
        return 0.002 + 0.01 / (k + 1)

    stages = [gx.decoupled_weight_decay(0.2), *([gx.proximal(prox)] if prox else [])]
    literal = oracles.accelerated(
        compute_gradient, START, 300, rate, beta, decay=0.2, prox=prox or (lambda x, _: x)
    )
    assert_close(
        run_with_lookahead_gradient(make_heavy_ball(momentum, rate, *stages), 300), literal, 1e-11
    )
    preset = gx.nesterov(rate, momentum, weight_decay=0.2, prox=prox)
    assert_close(run_optimizer(preset, compute_quadratic, START, 300), literal, 1e-11)


@pytest.mark.parametrize(
    ("momentum", "beta"),
    [
        (gx.momentum.fista(), oracles.fista),
        (0.95, lambda k: 0.95),
        (gx.momentum.chambolle_dossal(2), lambda k: (k - 1) / (k + 2)),
    ],
)
def test_restart_follows_the_literal_loop(momentum, beta, x64):
    literal, plain = (
        oracles.accelerated(compute_gradient, START, 60, lambda *_: 0.3, beta, restart=on)
        for on in (True, False)
    )
    assert_close(
        run_optimizer(
            gx.nesterov(0.3, gx.momentum.restart(momentum)), compute_quadratic, START, 60
        ),
        literal,
    )
    assert compute_quadratic(literal[-1]) < compute_quadratic(plain[-1]) / 10


@pytest.mark.parametrize(
    "momentum", [gx.momentum.fista(), gx.momentum.restart(gx.momentum.fista())]
)
def test_fista_finds_the_lasso_solution_with_exact_zeros(momentum, x64):
    from sklearn.linear_model import Lasso

    problem = gx.problems.least_squares(10, noise=0.1)
    optimizer = gx.nesterov(1 / problem.L, momentum, prox=soft_threshold)
    found = gx.fit(problem.loss, problem.params, problem.data, optimizer, epochs=600).params
    expected = Lasso(0.3, fit_intercept=False, tol=1e-14).fit(*map(np.array, problem.data)).coef_
    assert_close(found, expected, 1e-9)
    assert 0 < (expected == 0).sum() < 20
    np.testing.assert_array_equal(found == 0, expected == 0)


def test_a_momentum_changed_between_steps_leaves_the_iterate_exact(x64):
    optimizer = optax.inject_hyperparams(gx.nesterov)(0.1, lambda k: 0.9 / (k + 1.0))
    params, state = apply_gradients(optimizer, 0.0, np.ones(5))
    literal = oracles.gsgd(lambda W, k: 1.0, 0.0, 5, 0.1, beta=lambda k: 0.9 / (k + 1))
    assert_close(gx.eval_params(params, state), literal[-1])


PARAMS = {"a": 0.0, "b": {"c": 0.0}, "frozen": 7.0}
ONES = jax.tree.map(lambda _: np.ones(2), PARAMS)
LABELS = {"a": "a", "b": "b", "frozen": "frozen"}


def test_accessors_work_leaf_by_leaf_through_wrappers():
    groups = {
        "a": make_heavy_ball(0.5, 1.0),
        "b": gx.nesterov(1.0, 0.25),
        "frozen": optax.set_to_zero(),
    }
    optimizer = optax.MultiSteps(optax.partition(groups, LABELS), 2)
    for wrapped in (optimizer, gx.at_lookahead(optimizer)):
        params, state = apply_gradients(wrapped, PARAMS, ONES)
        assert gx.eval_params(params, state) == {"a": -1, "b": {"c": -1}, "frozen": 7}
        assert gx.lookahead_params(params, state) == {"a": -1.5, "b": {"c": -1.25}, "frozen": 7}
    assert gx.diagnostics(state, "b") == {"step": 1, "learning_rate": 1, "momentum": 0.25}
    with pytest.raises(ValueError, match=r"group must be one of \['a', 'b'\]"):
        gx.diagnostics(state)


def test_accessors_work_through_chained_masks():
    masks = [{name: name == own for name in PARAMS} for own in "ab"]
    optimizer = optax.chain(*(optax.masked(gx.nesterov(1.0, 0.5), mask) for mask in masks))
    iterate = gx.eval_params(*apply_gradients(optimizer, PARAMS, ONES))
    assert (iterate["a"], iterate["b"]) == (-2.5, {"c": -2.5})


def test_eval_params_equals_optax_for_schedule_free_and_passes_others_through():
    params, state = apply_gradients(optax.contrib.schedule_free_adamw(0.1), PARAMS, ONES)
    assert_close(
        gx.eval_params(params, (state,)),
        optax.contrib.schedule_free_eval_params(state, params),
        1e-6,
    )
    params, state = apply_gradients(optax.adam(0.1), PARAMS, ONES)
    assert gx.eval_params(params, state) == params


def test_a_transform_after_the_rate_raises_where_the_point_matters():
    scaled, lookahead = (
        optax.chain(inner, optax.scale(0.5)) for inner in (make_heavy_ball(), gx.nesterov(0.1))
    )
    assert gx.eval_params(1.0, scaled.init(1.0)) == 1
    for call in (
        lambda: gx.lookahead_params(1.0, scaled.init(1.0)),
        lambda: gx.at_lookahead(scaled).init(1.0),
        lambda: gx.eval_params(1.0, lookahead.init(1.0)),
        lambda: gx.fit(lambda *_: 1 / 0, jnp.ones(1), jnp.ones(1), lookahead, epochs=1),
    ):
        with pytest.raises(ValueError, match=r"follows lr_schedule.*Move scaling into the rate"):
            call()


@pytest.mark.parametrize("optimizer", [gx.nesterov(0.1), optax.contrib.schedule_free_sgd()])
def test_a_state_that_lost_its_types_raises(optimizer):
    with pytest.raises(ValueError, match=r"plain dicts.*optimizer\.init"):
        gx.eval_params(PARAMS, serialization.to_state_dict(optimizer.init(jnp.ones(1))))


def test_lookahead_needs_a_heavy_ball_and_the_same_params():
    with pytest.raises(ValueError, match="no heavy_ball"):
        gx.at_lookahead(gx.adam(0.1)).init(1.0)
    with pytest.raises(ValueError, match="that params lacks"):
        gx.eval_params({"params": PARAMS}, gx.nesterov(0.1).init(PARAMS))


def test_params_may_have_the_names_of_state_fields():
    params = dict.fromkeys(("z", "b1", "counter", "scalars"), jnp.bfloat16(1))
    assert gx.eval_params(params, gx.adam(0.1).init(params)) == params


def test_a_donated_step_with_weight_decay_copies_no_buffer():
    optimizer = gx.nesterov(0.1, weight_decay=0.1)

    def take_step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return params + updates, state

    params = jnp.ones(10_000)
    lowered = jax.jit(take_step, donate_argnums=(0, 1)).lower(
        params, optimizer.init(params), params
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < params.nbytes / 2
