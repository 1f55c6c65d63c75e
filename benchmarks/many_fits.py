"""1,000 small bounded fits: `auto_full_batch` under `vmap` against a loop over SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize

import gsgd_optax as gx
from benchmarks.timing import format_ratio, format_table, measure_seconds, publish_result

FIT_COUNT = 1000
GRADIENT_TOLERANCE = 1e-5  # SciPy's default.
TIMES = np.linspace(0, 4, 32)
START = np.array([1.0, 1.0, 0.5])
BOUNDS = np.zeros(3), np.full(3, 10.0)


def compute_loss(params, observations):
    amplitude, rate, offset = params
    return jnp.sum((amplitude * jnp.exp(-rate * TIMES) + offset - observations) ** 2)


def make_observations():
    """Noisy decays. For about a fifth of them the best offset is at its lower bound."""
    rng = np.random.default_rng(0)
    amplitude, rate, offset = rng.uniform([1, 0.5, -0.25], [5, 3, 1], (FIT_COUNT, 3)).T[..., None]
    return amplitude * np.exp(-rate * TIMES) + offset + rng.normal(0, 0.05, (FIT_COUNT, len(TIMES)))


def fit_curve(observations):
    optimizer = gx.auto_full_batch(bounds=BOUNDS)

    def run_step(carry):
        params, state, _ = carry
        value, grads = jax.value_and_grad(compute_loss)(params, observations)
        updates, state = optimizer.update(grads, state, params, value=value)
        norm = gx.compute_projected_gradient_norm(grads, params, state)
        return optax.apply_updates(params, updates), state, norm

    carry = START, optimizer.init(START), jnp.inf
    params, state, _ = jax.lax.while_loop(lambda c: c[2] > GRADIENT_TOLERANCE, run_step, carry)
    return gx.eval_params(params, state)


@jax.enable_x64(True)
def benchmark_many_fits():
    observations = make_observations()
    evaluate, fit_curves = jax.jit(jax.value_and_grad(compute_loss)), jax.jit(jax.vmap(fit_curve))

    def fit_with_scipy():
        options = {"jac": True, "method": "L-BFGS-B", "bounds": scipy.optimize.Bounds(*BOUNDS)}

        def evaluate_on_host(params, row):
            value, grads = evaluate(params, row)
            return float(value), np.asarray(grads)

        fits = (
            scipy.optimize.minimize(evaluate_on_host, START, (y,), **options) for y in observations
        )
        return np.array([fit.x for fit in fits])

    runners = {"`auto_full_batch` under `vmap`": lambda: fit_curves(observations)}
    runners["a loop over SciPy's L-BFGS-B"] = fit_with_scipy
    losses = np.array([jax.vmap(compute_loss)(run(), observations) for run in runners.values()])
    seconds = np.median([[measure_seconds(run) for run in runners.values()] for _ in range(3)], 0)
    gaps = (losses - losses.min(0)).max(1)
    rows = [
        [name, f"{1000 * time:.0f} ms", format_ratio(seconds[1] / time), f"{gap:.0e}"]
        for name, time, gap in zip(runners, seconds, gaps, strict=True)
    ]
    header = ["solver", "time", "speed", "largest loss above the other's"]
    publish_result("many fits", format_table(header, rows))
