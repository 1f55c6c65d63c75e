"""`auto_full_batch` against known optima and SciPy.

The losses are evaluated outside the optimizer's step, so that problems of one size share it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from sklearn.datasets import load_breast_cancer

import gsgd_optax as gx
from gsgd_optax.wrappers.convergence import rejects_nonfinite_steps

# NIST's Misra1a data set: pressure and volume.
MISRA_DATA = (
    77.6, 114.9, 141.1, 190.8, 239.9, 289.0, 332.8, 378.4, 434.8, 477.3, 536.8, 593.1, 689.1, 760.0,
    10.07, 14.73, 17.94, 23.93, 29.61, 35.18, 40.02, 44.82, 50.76, 55.05, 61.01, 66.4, 75.47, 81.78,
)  # fmt: skip
SCALES = (1.0, 2.0, 3.0)


def compute_rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def compute_quadratic(x):
    return jnp.sum(jnp.array(SCALES) * (x - 1) ** 2) + jnp.sum(x - 1) ** 2


def compute_snail(x):
    square = x[0] ** 2 + x[1] ** 2
    r = jnp.sqrt(square + 1e-10)
    return square / (1 + square) * (1 + r * (1.5 - 0.5 * jnp.cos(r - jnp.arctan2(x[1], x[0]))))


def compute_helix(x):
    turn = jnp.arctan2(x[1], x[0]) / (2 * np.pi)
    return 100 * ((x[2] - 10 * turn) ** 2 + (jnp.hypot(x[0], x[1]) - 1) ** 2) + x[2] ** 2


def compute_misra(x):
    pressure, volume = jnp.array(MISRA_DATA).reshape(2, -1)
    return jnp.sum((x[0] * (1 - jnp.exp(-x[1] * pressure)) - volume) ** 2)


def compute_growth(x):
    """It is constant where the exponent is very negative, and the start's gradient points there."""
    log_size = jnp.log(jnp.arange(2.0, 26))
    expected = 2 * jnp.exp(0.5 * log_size + 0.1 * log_size**2)
    return jnp.sum((x[0] * jnp.exp(x[1] * log_size + x[2] * log_size**2) - expected) ** 2)


# Each has a loss, a start and the optimum. A problem in two variables ignores the third.
PROBLEMS = {
    "rosenbrock": (compute_rosenbrock, [-1.2, 1, 0], [1, 1, 0]),
    "distant_rosenbrock": (compute_rosenbrock, [-300, 500, 0], [1, 1, 0]),
    "huber": (
        lambda x: jnp.sum(jnp.sqrt(1 + ((x - 1) * jnp.array(SCALES)) ** 2)),
        [1e5, -1e4, 1e3],
        1,
    ),
    "cosh": (lambda x: jnp.sum(jnp.cosh((x - 1) * jnp.array(SCALES))), [9, -9, 9], 1),
    "nan_below_zero": (lambda x: jnp.sum(jnp.sqrt(x) * (x - 3e-2)), [5, 50, 1], 1e-2),
    "huge_loss": (lambda x: 1e20 * compute_quadratic(x), [0.3, -2, 4], 1),
    "tiny_loss": (lambda x: 1e-20 * compute_quadratic(x), [0.3, -2, 4], 1),
    "tiny_start": (compute_quadratic, [1e-12, 5, 1e-7], 1),
    "optimal_start": (compute_quadratic, [1, 1, 1], 1),
    "snail": (compute_snail, [10, 10, 0], 0),
    "helix": (compute_helix, [-1, 0, 0], [1, 0, 0]),
    "misra": (compute_misra, [500, 1e-4, 0], [238.94212918, 5.5015643181e-4, 0]),
    "growth": (compute_growth, [100, 0, 0], [2, 0.5, 0.1]),
    "finite_gradient_at_nan": (lambda x: jnp.sum(100 * x - jnp.log(x)), [1, 1, 1], 0.01),
}


@functools.cache
def differentiate(loss):
    return jax.jit(jax.value_and_grad(loss))


@functools.partial(jax.jit, static_argnames="memory")
def take_step(params, state, value, grads, bounds=None, memory=None):
    optimizer = gx.auto_full_batch(bounds=bounds, memory=memory)
    updates, state = optimizer.update(grads, state, params, value=value)
    params = optax.apply_updates(params, updates)
    return params, state, gx.eval_params(params, state)


@functools.partial(jax.jit, static_argnames="memory")
def init_state(params, memory=None):
    return gx.auto_full_batch(memory=memory).init(params)


def run_optimizer(evaluate, start, step_count, state=None, *, pass_value=True, **options):
    """Return the evaluated points, the best point after each, and the last params and state."""
    params, trials, best_points = jnp.asarray(np.asarray(start, float)), [], []
    state = init_state(params, options.get("memory")) if state is None else state
    for _ in range(step_count):
        trials.append(np.asarray(params))
        value, grads = evaluate(params)
        value = value if pass_value else None
        params, state, best = take_step(params, state, value, grads, **options)
        best_points.append(np.asarray(best))
    return np.array(trials), np.array(best_points), (params, state)


@pytest.mark.parametrize("is_double", [False, True])
@pytest.mark.parametrize("name", PROBLEMS)
def test_converges_and_stays_at_the_optimum(name, is_double):
    loss, start, optimum = PROBLEMS[name]
    step_count = 1250 if name in ("snail", "helix") else 350
    with jax.enable_x64(is_double):
        for pass_value in (True, False)[: 1 if name == "finite_gradient_at_nan" else 2]:
            paths = run_optimizer(differentiate(loss), start, step_count, pass_value=pass_value)[:2]
            tail, tolerance = np.array(paths)[:, 250:], 1e-8 if is_double else 1e-4
            expected = np.broadcast_to(optimum, tail.shape)
            np.testing.assert_allclose(tail, expected, rtol=tolerance, atol=tolerance / 100)


def test_eval_params_is_the_evaluated_point_of_least_loss(x64):
    trials, best_points, _ = run_optimizer(differentiate(compute_rosenbrock), [-3, 5, 0], 30)
    losses = compute_rosenbrock(trials.T)
    assert np.sum(np.diff(losses) > 0) >= 3
    expected = trials[[np.argmin(losses[: k + 1]) for k in range(30)]]
    np.testing.assert_array_equal(best_points, expected)


def test_a_step_that_raises_the_loss_is_shortened(x64):
    """Both slopes of the first step are negative, so only the loss shows the wall between them."""

    def compute_loss(x):
        return -x[0] + 5 * jnp.tanh(100 * (x[0] - 0.15))

    trials, best_points, _ = run_optimizer(differentiate(compute_loss), [0, 0, 0], 60)
    assert 0 < trials[2, 0] < trials[1, 0]
    np.testing.assert_allclose(best_points[-1, 0], 0.15 - np.arccosh(500**0.5) / 100)


def test_a_nonfinite_start_gives_nonfinite_params(x64):
    loss = PROBLEMS["finite_gradient_at_nan"][0]
    _, best_points, (params, state) = run_optimizer(differentiate(loss), [-1, 1, 1], 3)
    assert np.isnan(best_points).all()
    assert gx.compute_projected_gradient_norm(params, params, state) == np.inf


@pytest.mark.parametrize("pass_value", [False, True])
def test_loaded_weights_are_not_pulled_back(x64, pass_value):
    evaluate = differentiate(compute_quadratic)
    *_, (_, state) = run_optimizer(evaluate, [0.3, -2, 4], 100, pass_value=pass_value)
    start = [5.0, 5, 5]
    _, best_points, _ = run_optimizer(evaluate, start, 30, state, pass_value=pass_value)
    np.testing.assert_array_equal(best_points[0], start)
    assert compute_quadratic(best_points[1]) < 0.99 * compute_quadratic(best_points[0])
    np.testing.assert_allclose(best_points[-1], 1)


@pytest.mark.parametrize("first_step_count", [3, 300])
def test_follows_a_loss_that_is_replaced_by_a_higher_one(x64, first_step_count):
    evaluate = differentiate(compute_quadratic)
    *_, (params, state) = run_optimizer(evaluate, [0.3, -2, 4], first_step_count)
    shifted = differentiate(lambda x: compute_quadratic(x - 1) + 100)
    np.testing.assert_allclose(run_optimizer(shifted, params, 60, state)[1][-1], 2)


@pytest.mark.parametrize(("sign", "decay"), [(1, 1e-3), (1, 5.0), (-1, 0.0)])
def test_follows_the_gradient_if_it_is_not_that_of_the_value(x64, sign, decay):
    """As after `add_decayed_weights` or `ascend` in a chain."""

    def evaluate(x):
        value, grad = differentiate(compute_quadratic)(x)
        return sign * value, grad + decay * x

    hessian = 2 * np.diag(SCALES) + 2
    expected = np.linalg.solve(hessian + decay * np.eye(3), hessian.sum(1))
    best_points = run_optimizer(evaluate, [0.3, -2, 4], 300)[1]
    np.testing.assert_allclose(best_points[60:], np.tile(expected, (240, 1)), rtol=1e-6)


def test_needs_a_fifth_of_the_gradients_of_scipy_on_raw_features(x64):
    x, y = load_breast_cancer(return_X_y=True)
    evaluate = differentiate(
        lambda w: optax.sigmoid_binary_cross_entropy(x @ w, y).mean() + 5e-4 * w @ w
    )
    best_points = run_optimizer(evaluate, np.zeros(30), 200)[1]
    options = {"maxfun": 500, "ftol": 0}
    baseline = scipy.optimize.minimize(
        evaluate, np.zeros(30), jac=True, method="L-BFGS-B", options=options
    )
    assert evaluate(best_points[99])[0] < baseline.fun
    assert np.abs(evaluate(best_points[-1])[1]).max() < 1e-8


def test_converges_with_one_pair(x64):
    best_points = run_optimizer(differentiate(compute_rosenbrock), [-1.2, 1, 0], 300, memory=1)[1]
    np.testing.assert_allclose(best_points[-1], [1, 1, 0], atol=1e-6)


@pytest.mark.parametrize("is_double", [False, True])
def test_bounded_least_squares_equals_scipy_and_never_leaves_the_bounds(is_double):
    for seed in range(9):
        rng, dtype = np.random.default_rng(seed), np.float64 if is_double else np.float32
        matrix, target = rng.normal(size=(20, 10)) + seed % 3, 3 * rng.normal(size=20)
        lower = np.where(rng.random(10) < 0.2, -np.inf, rng.uniform(-0.5, 0.3, 10)).astype(dtype)
        upper = np.where(rng.random(10) < 0.2, np.inf, rng.uniform(0.31, 0.7, 10)).astype(dtype)
        expected = scipy.optimize.lsq_linear(matrix, target, (lower, upper), "bvls").x

        def evaluate(x, matrix=matrix, target=target, dtype=dtype):
            residual = matrix @ np.asarray(x) - target
            return dtype(residual @ residual), (2 * residual @ matrix).astype(dtype)

        start = 10 * rng.normal(size=10)  # Outside the bounds.
        with jax.enable_x64(is_double):
            trials, best_points, (params, state) = run_optimizer(
                evaluate, start, 100, bounds=(lower, upper)
            )
            norm = float(gx.compute_projected_gradient_norm(evaluate(params)[1], params, state))
        for points in (trials[1:], best_points):
            np.testing.assert_array_equal(points, np.clip(points, lower, upper))
        np.testing.assert_allclose(best_points[-1], expected, atol=1e-9 if is_double else 1e-5)
        assert norm < (1e-9 if is_double else 1e-4)


def test_fit_with_pytree_bounds_in_a_partition_under_strict_promotion():
    params = {"a": jnp.zeros(3), "b": {"c": jnp.zeros(()), "d": jnp.zeros(2)}, "e": jnp.zeros(2)}
    lower = {"a": [-np.inf, 0, 0], "b": None, "e": 0}
    upper = {"a": np.array([0.5, 9, 0]), "b": {"c": None, "d": 0.25}, "e": 0}
    groups = {"on": gx.auto_full_batch(bounds=(lower, upper)), "off": optax.sgd(0.05)}
    optimizer = optax.partition(groups, {"a": "on", "b": "on", "e": "off"})

    def compute_loss(params, _):
        return sum(jnp.sum(jnp.cosh(x - 1)) for x in jax.tree.leaves(params))

    with jax.numpy_dtype_promotion("strict"):
        jax.eval_shape(
            functools.partial(optimizer.update, value=1.0), params, optimizer.init(params), params
        )
    result = gx.fit(compute_loss, params, np.zeros(1), optimizer, epochs=300, progress=False)
    actual = np.hstack(jax.tree.leaves(result.params))
    np.testing.assert_allclose(actual, [0.5, 1, 0, 1, 0.25, 0.25, 1, 1], atol=1e-4)
    assert rejects_nonfinite_steps(result.opt_state)


def test_vmap_over_bounds_gives_each_optimum_and_nan_for_an_empty_box():
    def solve(upper):
        optimizer, start = gx.auto_full_batch(bounds=(-1.0, upper)), jnp.array([-1.0, -1.0])

        def run_step(_, carry):
            value, grads = jax.value_and_grad(compute_rosenbrock)(carry[0])
            updates, state = optimizer.update(grads, carry[1], carry[0], value=value)
            return carry[0] + updates, state

        return jax.lax.fori_loop(0, 80, run_step, (start, optimizer.init(start)))

    best = gx.eval_params(*jax.jit(jax.vmap(solve))(jnp.array([0.5, 2.0, -2.0])))
    np.testing.assert_allclose(best, [[0.5, 0.25], [1, 1], [np.nan, np.nan]], atol=1e-5)


def test_other_optimizers_report_the_largest_gradient_entry():
    params = {"w": np.ones(2, np.float32), "step": np.int32(3)}
    state = optax.sgd(0.1).init(params)
    grads = {"w": np.float32([1, -2]), "step": np.zeros((), jax.dtypes.float0)}
    assert gx.compute_projected_gradient_norm(grads, params, state) == 2
    assert not rejects_nonfinite_steps(state)


def test_no_start_stalls_on_a_loss_with_cancellation():
    """XLA can round this loss differently in each kernel, so a point can seem worse than itself."""
    problem = gx.problems.rosenbrock()
    optimizer = optax.chain(gx.quasi_newton(), gx.lr_schedule(1.0))
    for start in np.random.default_rng(0).uniform(-2, 2, (8, 2)).astype(np.float32):
        result = gx.fit(problem.loss, start, problem.data, optimizer, epochs=150)
        np.testing.assert_allclose(result.params, 1, atol=1e-3)
