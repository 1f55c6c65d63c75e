"""The five stages against the literal algorithm, in every order."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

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

STAGES = {
    "v": gx.ema_second_moment(0.95),
    "w": gx.variance_correction(1e-3),
    "m": gx.ema_first_moment(0.8),
    "momentum": gx.heavy_ball(0.5),
    "rate": gx.lr_schedule(0.05),
}
shapes = st.lists(st.integers(1, 3), max_size=2).map(lambda shape: np.zeros(shape))
pytrees = st.recursive(
    shapes,
    lambda x: (
        st.tuples(x, x) | st.lists(x, min_size=1, max_size=2) | st.fixed_dictionaries({"a": x})
    ),
    max_leaves=4,
)
decays = st.floats(0, 0.999, allow_subnormal=False)


def with_schedules(values):
    return values | values.map(lambda x: lambda k: x * (k + 1) / (k + 3))


def compute_dependent_rate(k, alpha0, params, grad):
    w, g = (x if isinstance(x, np.ndarray) else ravel_pytree(x)[0] for x in (params, grad))
    return alpha0 * (1 + (w * w).mean()) / (1 + g @ g + 0.1 * k)


@settings(max_examples=8)
@given(
    tree=pytrees,
    rate=with_schedules(st.floats(1e-4, 0.05)),
    b1=with_schedules(decays),
    b2=with_schedules(decays),
    beta=with_schedules(st.floats(0, 0.9, allow_subnormal=False)),
    eps=st.floats(1e-3, 1),
    policy=st.sampled_from([None, compute_dependent_rate]),
)
def test_the_chain_equals_the_literal_algorithm(tree, rate, b1, b2, beta, eps, policy):
    with jax.enable_x64(True):
        zeros, unravel = ravel_pytree(tree)
        start, scale = np.linspace(1, 2, zeros.size), np.linspace(0.5, 3, zeros.size)
        optimizer = optax.chain(
            gx.ema_second_moment(b2),
            gx.variance_correction(eps),
            gx.ema_first_moment(b1),
            gx.heavy_ball(beta),
            gx.lr_schedule(rate, policy),
        )
        path = run_optimizer(
            optimizer, lambda p: scale @ ravel_pytree(p)[0] ** 2 / 2, unravel(start), 15
        )
        path = jax.vmap(lambda p: ravel_pytree(p)[0])(path)
    literal = oracles.gsgd(
        lambda W, k: scale * W, start, 15, rate, policy=policy, b1=b1, b2=b2, eps=eps, beta=beta
    )
    assert_close(path, literal)


@pytest.mark.parametrize("size", range(1, 6))
def test_every_order_of_every_subset_gives_the_formula_or_raises_with_the_fix(size, x64):
    def run(optimizer):
        params, state = jnp.asarray(START), optimizer.init(START)
        for _ in range(3):
            updates, state = optimizer.update(compute_gradient(params), state, params)
            params = optax.apply_updates(params, updates)
        return params

    for order in itertools.permutations(STAGES, size):
        optimizer = optax.chain(*map(STAGES.get, order))
        if order[-1] == "rate" and [x for x in order if x in "vw"] in ([], ["v", "w"]):
            terms = {"v": {"b2": 0.95}, "m": {"b1": 0.8}, "momentum": {"beta": 0.5}}
            settings = {k: x for name in order for k, x in terms.get(name, {}).items()}
            assert_close(
                run(optimizer),
                oracles.gsgd(compute_gradient, START, 3, 0.05, eps=1e-3, **settings)[-1],
            )
        else:
            with pytest.raises(ValueError, match=r"add gx\.|add a stage|End the stages with"):
                run(optimizer)


def test_gsgd_is_the_chain_with_decoupled_decay(x64):
    optimizer = gx.gsgd(0.05, b1=0.8, b2=0.9, momentum=0.5, weight_decay=0.1)
    literal = oracles.gsgd(compute_gradient, START, 30, 0.05, b1=0.8, b2=0.9, beta=0.5, decay=0.1)
    assert_close(run_optimizer(optimizer, compute_quadratic, START, 30), literal)


def test_the_two_momenta_differ_under_a_schedule(x64):
    def rate(k):
        return jnp.where(k == 0, 0.1, 0.01)

    assert_close(
        apply_gradients(optax.chain(gx.heavy_ball(0.9), gx.lr_schedule(rate)), 0.0, np.ones(2))[0],
        -0.2,
    )
    assert_close(apply_gradients(gx.sgd(rate, 0.9), 0.0, np.ones(2))[0], -0.119)


@pytest.mark.parametrize("nesterov", [False, True])
def test_sgd_keeps_its_buffer_while_the_momentum_is_zero(nesterov, x64):
    def mu(k):
        return 0.9 * (k % 4 >= 2)

    path = run_optimizer(
        gx.sgd(0.1, mu, dampening=0.3, nesterov=nesterov), compute_quadratic, START, 12
    )
    assert_close(path, oracles.momentum_sgd(compute_gradient, START, 12, 0.1, mu, 0.3, nesterov))


def test_scaling_by_minus_one_gives_the_older_maximize(x64):
    older = optax.chain(gx.sgd(0.1, weight_decay=0.5), optax.scale(-1))
    assert_close(apply_gradients(older, 1.0, np.ones(1))[0], 1.15)


def test_a_later_scale_shrinks_the_steps_by_that_scale_alone(x64):
    ball = optax.chain(gx.heavy_ball(0.9), gx.lr_schedule(0.1))
    scaled = apply_gradients(optax.chain(ball, optax.scale(0.1)), 0.0, np.ones(200))[0]
    assert_close(10 * scaled, oracles.gsgd(lambda W, k: 1.0, 0.0, 200, 0.1, beta=0.9)[-1])


def test_loading_new_weights_gives_them_no_velocity():
    optimizer = gx.gsgd(0.1, momentum=0.9)
    _, state = apply_gradients(optimizer, 0.0, np.zeros(3))
    assert apply_gradients(optimizer, 5.0, np.zeros(50), state)[0] == 5


def test_any_optax_transform_serves_as_q_a_or_w(x64):
    squares = optax.chain(
        optax.stateless_with_tree_map(lambda g, _: g * g), optax.ema(0.9, debias=False)
    )
    root = optax.stateless_with_tree_map(lambda v, _: (v + 1e-8) ** -0.5)
    a, rate = gx.first_moment(optax.ema(0.8, debias=False)), gx.lr_schedule(0.05)
    literal = oracles.gsgd(compute_gradient, START, 20, 0.05, b1=0.8, b2=0.9)
    for q in (
        [gx.second_moment(squares), gx.variance_correction()],
        [gx.preconditioner(optax.chain(squares, root))],
    ):
        assert_close(run_optimizer(optax.chain(*q, a, rate), compute_quadratic, START, 20), literal)


def test_an_a_after_heavy_ball_receives_the_momentum(x64):
    def update(g, state, params=None, *, momentum, **_):
        return (1 - momentum) * g, state

    def beta(k):
        return k / (k + 3)

    a = gx.first_moment(optax.GradientTransformationExtraArgs(lambda _: (), update))
    path = run_optimizer(
        optax.chain(gx.heavy_ball(beta), a, gx.lr_schedule(0.1)), compute_quadratic, START, 9
    )
    assert_close(
        path,
        oracles.gsgd(lambda W, k: (1 - beta(k)) * compute_gradient(W), START, 9, 0.1, beta=beta),
    )
    with pytest.raises(ValueError, match=r"move it after gx\.heavy_ball"):
        run_optimizer(
            optax.chain(a, gx.heavy_ball(beta), gx.lr_schedule(0.1)), compute_quadratic, START, 1
        )


@pytest.mark.parametrize("inject", [False, True])
@pytest.mark.parametrize(
    "mask",
    [
        {"layer": {"w": True, "b": False}, "frozen": True},
        lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    ],
)
def test_a_mask_selects_the_leaves_to_decay_inside_a_partition(mask, inject):
    params = {"layer": {"w": jnp.ones((1, 1)), "b": jnp.ones(1)}, "frozen": {"w": jnp.ones((1, 1))}}
    make = optax.inject_hyperparams(gx.adamw) if inject else gx.adamw
    groups = {"on": make(0.5, weight_decay=0.5, mask=mask), "off": optax.set_to_zero()}
    optimizer = optax.partition(groups, {"layer": "on", "frozen": "off"})
    after, _ = apply_gradients(optimizer, params, jax.tree.map(lambda x: 0 * x[None], params))
    assert_close(after, {"layer": {"w": 0.75, "b": 1}, "frozen": {"w": 1}})


def test_inject_hyperparams_leaves_policies_and_dtypes_uncalled():
    make = optax.inject_hyperparams(gx.gsgd)
    optimizer = make(
        1.0, b1=0.0, b2=None, policy=lambda k, a, W, g: a / 4, state_dtype=jnp.bfloat16
    )
    assert apply_gradients(optimizer, 0.0, np.ones(2))[0] == -0.5


def test_a_none_gradient_is_skipped_without_params():
    optimizer = optax.chain(gx.ema_first_moment(0.5), gx.lr_schedule(1.0))
    _, state = optimizer.update(
        {"a": 1.0, "b": {"c": 1.0}}, optimizer.init({"a": 0.0, "b": {"c": 0.0}})
    )
    updates, state = optimizer.update({"a": 1.0, "b": None}, state)
    assert updates == {"a": -0.75, "b": {"c": 0}}
    assert optax.tree.get(state, "mu") == {"a": 0.75, "b": {"c": 0.5}}


def test_a_complex_leaf_has_v_from_its_modulus(x64):
    grads = np.array([3 + 4j, 1j, -2])
    literal = oracles.gsgd(lambda W, k: grads[k], 0j, 3, 0.1, b1=0.9, b2=0.999)
    assert_close(apply_gradients(gx.gsgd(0.1), 0j, grads)[0], literal[-1])


def test_the_count_saturates():
    optimizer, limit = gx.adam(0.1), np.iinfo(np.int32).max
    state = optax.tree.set(optimizer.init(0.0), count=jnp.int32(limit - 1))
    state = optax.tree.set(state, mu=jnp.float32(1), nu=jnp.float32(1))
    params, state = apply_gradients(optimizer, 0.0, np.ones(3), state)
    assert gx.diagnostics(state)["step"] == limit
    assert_close(params, -0.3, 1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_ascend_before_muon_negates_its_gradient(dtype):
    params = {"kernel": jnp.eye(3, dtype=dtype), "bias": jnp.ones(3, dtype), "scale": jnp.ones(3)}
    grads = {"kernel": params["kernel"] + 1, "bias": params["bias"], "scale": None}
    actual, expected = (
        jax.jit(x.update)(grads, x.init(params), params)[0]
        for x in (optax.chain(first, gx.muon(0.1)) for first in (gx.ascend(), optax.scale(-1)))
    )
    assert_close(optax.tree.cast(actual, jnp.float32), optax.tree.cast(expected, jnp.float32), 1e-6)
