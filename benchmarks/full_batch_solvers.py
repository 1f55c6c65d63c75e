"""Runners for the full-batch benchmark.

Each returns a trace: entry k is the loss of the solver's answer after k + 1 evaluations. One
evaluation is the loss, the gradient or both at one point. The baselines' stopping tests are off.
"""

import functools

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize

import gsgd_optax as gx
from benchmarks.smooth_problems import load_problem

EVALUATION_LIMIT = 3000
HOLD_STEP_COUNT = 1000
DENSE_SIZE_LIMIT = 500


def compile_problem(name, dtype):
    """Return the problem, its loss and gradient in `dtype`, and its loss in float64."""
    with jax.enable_x64(True):
        problem = load_problem(name)
        exact = jax.jit(jax.value_and_grad(problem.loss)).lower(problem.start).compile()
    with jax.enable_x64(dtype == "float64"):
        evaluate = jax.jit(jax.value_and_grad(load_problem(name).loss))

    def compute_exact_loss(x):
        with jax.enable_x64(True):
            return float(exact(np.asarray(x, np.float64))[0])

    return problem, evaluate, compute_exact_loss


def run_scipy(name, method, dtype="float64"):
    """Credit SciPy with the best point that it has evaluated, even inside a line search."""
    problem, evaluate, compute_exact_loss = compile_problem(name, dtype)
    if method == "BFGS" and (problem.bounds or problem.start.size > DENSE_SIZE_LIMIT):
        return None
    losses = []

    def record_evaluation(x):
        with jax.enable_x64(dtype == "float64"):
            value, grad = evaluate(x.astype(dtype))
        losses.append(float(value) if dtype == "float64" else compute_exact_loss(x.astype(dtype)))
        return float(value), np.asarray(grad, np.float64)

    options = {"gtol": 0, "maxiter": EVALUATION_LIMIT}
    if method == "L-BFGS-B":
        options |= {"ftol": 0, "maxfun": EVALUATION_LIMIT}
    bounds = problem.bounds and scipy.optimize.Bounds(*problem.bounds)
    scipy.optimize.minimize(
        record_evaluation, problem.start, jac=True, method=method, bounds=bounds, options=options
    )
    return np.fmin.accumulate(losses[:EVALUATION_LIMIT])


def iterate_until_stalled(step, carry):
    """Collect a trace from `step(carry) -> carry, loss, evaluation_count`."""
    step, losses = equinox.filter_jit(step), []
    while len(losses) < EVALUATION_LIMIT and (len(losses) < 200 or losses[-1] < losses[-200]):
        carry, loss, evaluation_count = step(carry)
        previous = losses[-1] if losses else np.inf
        losses += [previous] * (int(evaluation_count) - 1) + [np.fmin(previous, float(loss))]
    return np.array(losses[:EVALUATION_LIMIT])


@jax.enable_x64(True)
def run_optax_lbfgs(name):
    problem, optimizer = load_problem(name), optax.lbfgs()
    if problem.bounds:
        return None

    def step(carry):
        x, state = carry
        value, grad = optax.value_and_grad_from_state(problem.loss)(x, state=state)
        is_cached = jnp.isfinite(optax.tree.get(state, "value"))
        updates, state = optimizer.update(
            grad, state, x, value=value, grad=grad, value_fn=problem.loss
        )
        evaluation_count = optax.tree.get(state, "num_linesearch_steps") + ~is_cached
        return (x + updates, state), optax.tree.get(state, "value"), evaluation_count

    return iterate_until_stalled(step, (problem.start, optimizer.init(problem.start)))


@jax.enable_x64(True)
def run_optimistix(name):
    """Its dense BFGS up to `DENSE_SIZE_LIMIT` variables, and its L-BFGS above."""
    problem = load_problem(name)
    if problem.bounds:
        return None
    is_dense, start = problem.start.size <= DENSE_SIZE_LIMIT, jnp.asarray(problem.start)
    solver = (optimistix.BFGS if is_dense else optimistix.LBFGS)(rtol=0, atol=0)

    def compute_loss(x, _):
        return problem.loss(x), None

    def step(carry):
        x, state, _ = solver.step(compute_loss, carry[0], None, {}, carry[1], frozenset())
        return (x, state), state.f_info.f, 1

    scalar = jax.ShapeDtypeStruct((), start.dtype)
    state = solver.init(compute_loss, start, None, {}, scalar, None, frozenset())
    return iterate_until_stalled(step, (start, state))


@functools.partial(jax.jit, donate_argnums=1)
def advance_auto_full_batch(params, state, value, grad, bounds):
    """The loss is evaluated outside, so that problems of one size share a compiled step."""
    updates, state = gx.auto_full_batch(bounds=bounds).update(grad, state, params, value=value)
    params = optax.apply_updates(params, updates)
    return params, state, gx.eval_params(params, state)


def run_auto_full_batch(name, dtype="float64"):
    """Run for `HOLD_STEP_COUNT` steps past the last improvement, and judge `gx.eval_params`."""
    problem, evaluate, compute_exact_loss = compile_problem(name, dtype)
    losses, last_improvement = [], 0
    with jax.enable_x64(dtype == "float64"):
        params, bounds = jax.tree.map(lambda x: jnp.asarray(x, dtype), problem[1:3])
        state = jax.jit(gx.auto_full_batch().init)(params)
        while len(losses) <= min(last_improvement, EVALUATION_LIMIT) + HOLD_STEP_COUNT:
            value, grad = evaluate(params)
            params, state, best = advance_auto_full_batch(params, state, value, grad, bounds)
            if bounds and not np.array_equal(params, np.clip(np.asarray(params), *bounds)):
                raise RuntimeError(f"{name}: step {len(losses)} left the bounds.")
            losses.append(compute_exact_loss(best))
            reference = losses[last_improvement]
            if losses[-1] < reference - 1e-10 * min(losses[0] - reference, 1 + abs(reference)):
                last_improvement = len(losses) - 1
    return np.array(losses)
