"""Each policy against its formula, and where the formula breaks down."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests import oracles
from tests.helpers import (
    HESSIAN,
    START,
    apply_gradients,
    assert_close,
    compute_gradient,
    compute_quadratic,
    run_optimizer,
)

POLICIES = {
    "step_decay": gx.policies.step_decay(0.5, 3),
    "cauchy": gx.policies.cauchy(),
    "lagged_cauchy": gx.policies.lagged_cauchy(),
    **{f"bb{variant}": gx.policies.barzilai_borwein(variant) for variant in (1, 2, 3)},
    "sgd_bb": gx.policies.sgd_bb(3),
    "adgd": gx.policies.adgd(),
    "polyak": gx.policies.polyak(),
    "hypergradient": gx.policies.hypergradient(1e-3),
    "adagrad_norm": gx.policies.adagrad_norm(1e-3),
    "dog": gx.policies.dog(1e-3),
}
for_each_policy = pytest.mark.parametrize("name", POLICIES)


@for_each_policy
@pytest.mark.parametrize("beta", [0.0, 0.3], ids=["plain", "lookahead"])
def test_follows_its_formula(name, beta, x64):
    rule = oracles.make_policy_oracle(name, 0.4, compute_quadratic, HESSIAN)
    iterates = []

    def prox(x, alpha):
        iterates.append(x)
        return x

    def alpha(k, y, g):  # DoG measures how far the iterate has gone, and the others use y.
        return rule(k, iterates[-1] if name == "dog" and k else y, g)

    literal = oracles.accelerated(compute_gradient, START, 13, alpha, lambda _: beta, prox=prox)
    policy = POLICIES[name]
    optimizer = gx.nesterov(0.4, beta, policy=policy) if beta else gx.lr_schedule(0.4, policy)
    assert_close(run_optimizer(optimizer, compute_quadratic, START, 13), literal, 1e-10)


def test_a_secant_policy_takes_grad_point_from_the_caller_of_nesterov_lookahead(x64):
    optimizer = optax.chain(gx.heavy_ball(0.3), gx.lr_schedule(0.4, POLICIES["bb1"]))
    params, state = START, optimizer.init(START)
    for _ in range(6):
        grads, point = (
            gx.nesterov_lookahead(compute_gradient)(params, state),
            gx.lookahead_params(params, state),
        )
        updates, state = optimizer.update(grads, state, params, grad_point=point)
        params = params + updates
    rule = oracles.make_policy_oracle("bb1", 0.4, compute_quadratic, HESSIAN)
    assert_close(params, oracles.accelerated(compute_gradient, START, 6, rule, lambda _: 0.3)[-1])


def test_polyak_measures_in_the_w_norm(x64):
    optimizer = gx.gsgd(10.0, b1=None, b2=0.0, eps=0.0, policy=gx.policies.polyak(1.0))
    grads = np.array([3.0, -4.0])
    updates, _ = optimizer.update(grads, optimizer.init(grads), grads, value=15.0)
    assert_close(updates, -(15 - 1) / 7 * np.sign(grads))


@for_each_policy
def test_does_not_move_at_a_zero_gradient(name):
    path = run_optimizer(gx.lr_schedule(0.1, POLICIES[name]), compute_quadratic, np.zeros(6), 60)
    assert_close(path, 0)


@for_each_policy
def test_descends_at_negative_curvature(name):
    path = run_optimizer(gx.lr_schedule(0.1, POLICIES[name]), lambda x: 1 + jnp.cos(x), 0.1, 7)
    assert np.isfinite(path).all()
    assert 0.1 < path[0] < path[1]


@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e20])
@pytest.mark.parametrize("name", ["bb1", "bb2", "bb3", "adgd", "cauchy", "lagged_cauchy", "sgd_bb"])
def test_converges_at_any_scale_of_the_loss(name, scale):
    path = run_optimizer(
        gx.lr_schedule(0.01, POLICIES[name]), lambda x: scale * compute_quadratic(x - 1), START, 400
    )
    assert_close(path[-1], 1, 1e-3)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
@pytest.mark.parametrize(
    "optimizer",
    [
        gx.lr_schedule(1e30, gx.policies.polyak()),
        gx.lr_schedule(1.0, gx.policies.adagrad_norm()),
        gx.lr_schedule(1.0, gx.policies.dog(0.01)),
    ],
)
def test_scale_free_policies_take_the_same_path_at_any_scale(optimizer, scale):
    scaled = run_optimizer(optimizer, lambda x: scale * compute_quadratic(x), START, 10)
    assert_close(scaled, run_optimizer(optimizer, compute_quadratic, START, 10), 1e-3)


def test_hypergradient_stays_finite_at_a_huge_scale():
    optimizer = gx.lr_schedule(0.01, POLICIES["hypergradient"])
    assert np.isfinite(
        run_optimizer(optimizer, lambda x: 1e20 * compute_quadratic(x), START, 100)
    ).all()


def test_k_is_a_float_that_can_be_squared():
    optimizer = gx.lr_schedule(1.0, lambda k, alpha0, params, grad: 1e12 / (k * k))
    state = optax.tree.set(optimizer.init(0.0), count=jnp.int32(10**6))
    assert_close(apply_gradients(optimizer, 0.0, np.ones(1), state)[0], -1, 1e-6)


def test_a_policy_must_return_a_scalar():
    optimizer = gx.lr_schedule(1.0, lambda k, alpha0, params, grad: grad)
    with pytest.raises(ValueError, match=r"one scalar, got shape \(6,\)"):
        jax.jit(optimizer.update)(START, optimizer.init(START), START)


def test_a_policy_sees_the_raw_gradient_and_the_direction_that_is_applied():
    def update(k, alpha0, params, grad, state, *, w, m, direction, **_):
        return alpha0, (grad, w * m, direction)

    policy = gx.Policy(lambda params: (params,) * 3, update)
    stages = gx.ema_second_moment(), gx.variance_correction(), gx.map_direction(jnp.sign)
    optimizer = optax.chain(*stages, gx.lr_schedule(0.25, policy))
    updates, state = optimizer.update(-7.0, optimizer.init(0.0), 0.0)
    assert (updates, *optax.tree.get(state, "policy_state")) == (0.25, -7, -1, -1)


@pytest.mark.parametrize("name", ["polyak", "cauchy"])
def test_a_line_search_runs_along_a_transformed_direction(name, x64):
    optimizer = optax.chain(gx.map_direction(jnp.sign), gx.lr_schedule(100.0, POLICIES[name]))
    g = compute_gradient(START)
    d = np.sign(g)
    rate = compute_quadratic(START) / (g @ d) if name == "polyak" else g @ d / (d @ HESSIAN @ d)
    assert_close(run_optimizer(optimizer, compute_quadratic, START, 1)[0], START - rate * d)


def test_a_policy_after_combine_moments_raises_and_names_map_direction():
    stages = gx.ema_first_moment(), gx.combine_moments(), optax.scale_by_sign()
    policy = gx.policies.prodigy()
    for plain in gx.gsgd(1.0, b1=None, b2=None, policy=policy), gx.lr_schedule(1.0, policy):
        assert_close(plain.update(1.0, plain.init(0.0), 0.0)[0], -1e-6, 1e-12)
    optimizer = optax.chain(*stages, gx.lr_schedule(1.0, gx.policies.dog()))
    with pytest.raises(ValueError, match=r"follows combine_moments.*gx\.map_direction"):
        gx.eval_params(START, optimizer.init(START))


def test_prodigy_trains_along_a_sign_direction(x64):
    stages = gx.ema_first_moment(), gx.map_direction(jnp.sign)
    schedule = optax.linear_schedule(1.0, 0.0, 400)
    optimizer = optax.chain(*stages, gx.lr_schedule(schedule, gx.policies.prodigy()))
    final = run_optimizer(optimizer, compute_quadratic, START, 400)[-1]
    assert compute_quadratic(final) < 1e-3 * compute_quadratic(START)
