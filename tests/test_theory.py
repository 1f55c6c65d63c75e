"""Published worst cases, rates and failures, in float64 through the public API."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests.helpers import apply_gradients, assert_close, run_optimizer

pytestmark = pytest.mark.usefixtures("x64")
horizons = pytest.mark.parametrize("n", [1, 2, 5, 20])


def compute_final_loss(problem, optimizer, n):
    return problem.value(run_optimizer(optimizer, problem.value, problem.params, n)[-1])


@horizons
def test_gradient_descent_meets_drori_and_teboulle(n):
    assert_close(
        compute_final_loss(gx.problems.huber(1 / (2 * n + 1)), gx.sgd(1.0), n), 1 / (4 * n + 2)
    )


@horizons
def test_nesterov_meets_taylor_hendrickx_and_glineur(n):
    optimizer, q = gx.nesterov(1.0, gx.momentum.chambolle_dossal(2)), n * n + 5 * n + 6
    assert_close(compute_final_loss(gx.problems.huber(4 / q), optimizer, n), 2 / q)


@horizons
def test_heavy_ball_meets_ghadimi_feyzmahdavian_and_johansson(n):
    optimizer = optax.chain(
        gx.heavy_ball(lambda k: k / (k + 2)), gx.lr_schedule(lambda k: 1 / (k + 2))
    )
    deltas = np.append(np.geomspace(1e-3, 1, 200), 1 / (n + 1))
    losses = jax.vmap(lambda delta: compute_final_loss(gx.problems.huber(delta), optimizer, n))(
        deltas
    )
    assert_close(losses.max(), 1 / (2 * n + 2), 1e-9)


@pytest.mark.parametrize(
    ("optimizer", "exponent"), [(gx.sgd(1.0), -0.5), (gx.nesterov(1.0, gx.momentum.fista()), -1)]
)
def test_the_slope_on_the_tridiagonal_function_distinguishes_the_methods(optimizer, exponent):
    problem, t = gx.problems.tridiagonal(4001), np.arange(1, 201)
    gap = (
        jax.vmap(problem.value)(run_optimizer(optimizer, problem.value, problem.params, 200))
        - problem.minimum
    )
    assert abs(np.polyfit(np.log(t[50:]), np.log(gap[50:]), 1)[0] - exponent) < 0.06


@pytest.mark.parametrize("steps", [5, 50])
def test_no_method_beats_the_lower_bound_and_nesterov_keeps_its_upper_one(steps):
    problem = gx.problems.tridiagonal(2 * steps + 1)
    unit = problem.L * jnp.sum(problem.optimum**2) / (steps + 1) ** 2
    methods = (
        gx.nesterov(1.0, gx.momentum.fista()),
        gx.sgd(1.0),
        gx.sgd(1.0, policy=gx.policies.cauchy()),
    )
    gaps = [
        compute_final_loss(problem, optimizer, steps) - problem.minimum for optimizer in methods
    ]
    assert 3 / 32 * unit <= min(gaps) <= gaps[0] <= 2 * unit


@pytest.mark.parametrize(
    ("optimizer", "exponent"), [(gx.sgd(1.0), -1), (gx.nesterov(1.0, gx.momentum.fista()), -2)]
)
def test_the_worst_gap_falls_like_1_over_t_against_1_over_t_squared(optimizer, exponent):
    curvatures, t = np.geomspace(1e-6, 1, 400), np.arange(1, 501)
    path = run_optimizer(optimizer, lambda x: curvatures @ x**2 / 2, np.ones(400), 500)
    worst = (curvatures * path**2 / 2).max(1)  # Each coordinate is a problem with L = R = 1.
    assert abs(np.polyfit(np.log(t[100:]), np.log(worst[100:]), 1)[0] - exponent) < 0.05


@pytest.mark.parametrize(
    ("make", "exponent"),
    [
        (lambda mu: gx.sgd(1.0), 1),
        (lambda mu: gx.nesterov(1.0, gx.momentum.strongly_convex(1.0, mu)), 0.5),
    ],
)
def test_steps_grow_like_kappa_against_its_root(make, exponent):
    kappas = np.array([1e2, 1e3, 1e4, 1e5])

    def steps(mu):
        path = run_optimizer(
            make(mu), lambda x: (x[0] ** 2 + mu * x[1] ** 2) / 2, np.ones(2), 800_000
        )
        return jnp.argmax(jnp.linalg.norm(path, axis=1) < 1e-3)

    assert (
        abs(np.polyfit(np.log(kappas), np.log(jax.vmap(steps)(1 / kappas)), 1)[0] - exponent) < 0.02
    )


def test_polyak_tuning_has_its_closed_form():
    rho, k = 9 / 11, np.arange(1, 61)
    path = run_optimizer(gx.polyak_heavy_ball(100, 1), lambda x: 50 * x**2, 1.0, 60)
    assert_close(np.abs(path), (1 + k * (1 + rho)) * rho**k, 1e-9)


def test_triple_momentum_shrinks_the_distance_like_rho():
    path = run_optimizer(
        gx.triple_momentum(100, 1), lambda x: np.array([1, 30, 100]) @ x**2 / 2, np.ones(3), 400
    )
    distance = np.linalg.norm(path, axis=1)
    assert_close((distance[-1] / distance[-3]) ** 0.5, 0.9, 1e-9)


def test_heavy_ball_cycles_where_nesterov_converges():
    problem = gx.problems.heavy_ball_cycle()
    path = run_optimizer(
        gx.polyak_heavy_ball(problem.L, problem.mu), problem.value, problem.params, 600
    )
    assert_close(np.sort(path[-3:]), np.array([-2208, 792, 2592]) / 1225, 1e-9)
    assert (
        compute_final_loss(problem, gx.nesterov(1 / 25, gx.momentum.strongly_convex(25, 1)), 600)
        < 1e-18
    )


@pytest.mark.parametrize(
    ("q", "expected", "tolerance"),
    [(gx.ema_second_moment, 1, 1e-9), (gx.max_second_moment, -0.9936265, 3e-8)],
)
def test_adam_converges_to_the_maximum_and_the_running_maximum_does_not(q, expected, tolerance):
    optimizer = optax.chain(
        q(0.1),
        gx.variance_correction(0.0),
        gx.proximal(lambda x, _: jnp.clip(x, -1, 1)),
        gx.lr_schedule(lambda k: 0.5 / jnp.sqrt(k + 1)),
    )
    assert_close(
        apply_gradients(optimizer, 0.0, np.tile([3.0, -1, -1], 1000))[0], expected, tolerance
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: gx.problems.least_squares(1e3, noise=0.5),
        lambda: gx.problems.tridiagonal(9),
        lambda: gx.problems.rosenbrock(5),
        lambda: gx.problems.huber(0.1),
        gx.problems.heavy_ball_cycle,
        gx.problems.softmax_regression,
    ],
)
def test_a_problem_has_the_optimum_and_curvatures_it_states(make):
    problem = make()
    if problem.optimum is not None:
        assert_close(
            jax.value_and_grad(problem.value)(problem.optimum), (problem.minimum, 0), 1e-10
        )
    if problem.L is not None:
        size = problem.params.size
        curvatures = np.linalg.eigvalsh(
            jax.hessian(problem.value)(problem.params).reshape(size, size)
        )
        assert problem.mu - 1e-10 <= curvatures[0] <= curvatures[-1] <= problem.L + 1e-10
