"""Fit many bounded curves at once, with `auto_full_batch` under `vmap`.

    python examples/fit_curves.py
    python examples/fit_curves.py --quick

Each signal is a noisy Gaussian peak on a background that cannot be negative. Half of the true
backgrounds are 0, so the bound is active in many of the fits.
"""

import argparse
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gsgd_optax as gx


class Peak(NamedTuple):
    height: jax.typing.ArrayLike
    center: jax.typing.ArrayLike
    width: jax.typing.ArrayLike
    background: jax.typing.ArrayLike


class LoopState(NamedTuple):
    params: Peak
    opt_state: optax.OptState
    gradient_norm: jax.Array


POSITIONS = np.linspace(-5, 5, 128, dtype=np.float32)
LOWER = Peak(height=0.0, center=-5.0, width=0.1, background=0.0)
UPPER = Peak(height=np.inf, center=5.0, width=5.0, background=np.inf)
NOISE = 0.02
# Under vmap, the loop runs until the slowest fit stops. In float32, a few fits never reach a
# tolerance of 1e-5, and would make all the others wait for MAX_STEP_COUNT steps.
GRADIENT_TOLERANCE, MAX_STEP_COUNT = 5e-5, 100


def predict_signal(peak: Peak) -> jax.Array:
    distance = (POSITIONS - peak.center) / peak.width
    return peak.height * jnp.exp(-(distance**2) / 2) + peak.background


def compute_loss(peak: Peak, signal: jax.Array) -> jax.Array:
    return jnp.mean((predict_signal(peak) - signal) ** 2)


def fit_peak(signal: jax.Array) -> tuple[Peak, jax.Array]:
    """Return the best parameters for one signal, and the number of steps taken."""
    optimizer = gx.auto_full_batch(bounds=(LOWER, UPPER))

    def run_step(state: LoopState) -> LoopState:
        loss, grads = jax.value_and_grad(compute_loss)(state.params, signal)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params, value=loss)
        gradient_norm = gx.compute_projected_gradient_norm(grads, state.params, opt_state)
        return LoopState(optax.apply_updates(state.params, updates), opt_state, gradient_norm)

    def should_continue(state: LoopState) -> jax.Array:
        step_count = gx.diagnostics(state.opt_state)["step"]
        return (state.gradient_norm > GRADIENT_TOLERANCE) & (step_count < MAX_STEP_COUNT)

    center = jnp.asarray(POSITIONS)[signal.argmax()]
    guess = Peak(signal.max(), center, width=jnp.float32(1), background=jnp.float32(0))
    state = LoopState(guess, optimizer.init(guess), jnp.float32(jnp.inf))
    state = jax.lax.while_loop(should_continue, run_step, state)
    # state.params is the next point to evaluate. eval_params returns the best point so far.
    return gx.eval_params(state.params, state.opt_state), gx.diagnostics(state.opt_state)["step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="1,000 curves instead of 100,000")
    curve_count = 1000 if parser.parse_args().quick else 100_000
    rng = np.random.default_rng(0)
    expected = Peak(
        height=rng.uniform(1, 5, curve_count),
        center=rng.uniform(-2, 2, curve_count),
        width=rng.uniform(0.3, 1.5, curve_count),
        background=rng.uniform(-1, 1, curve_count).clip(min=0),
    )
    signals = jax.vmap(predict_signal)(expected)
    signals += rng.normal(0, NOISE, signals.shape)

    fit_peaks = jax.jit(jax.vmap(fit_peak)).lower(signals).compile()
    start_time = time.perf_counter()
    fitted, step_counts = jax.device_get(fit_peaks(signals))
    print(f"{curve_count:,} fits took {time.perf_counter() - start_time:.2f} s after compilation.")
    print(f"Steps: median {np.median(step_counts):.0f}, maximum {step_counts.max()}.")
    print(f"{np.mean(fitted.background == 0):.0%} of the backgrounds are at their bound.")

    for name, values, true_values in zip(Peak._fields, fitted, expected, strict=True):
        error = np.abs(values - true_values).max()
        print(f"{name}: largest error {error:.3f}")
        assert error < 3 * NOISE
    assert fitted.background.min() == 0
    # A least-squares optimum fits the noisy signal at least as well as the true parameters do.
    compute_losses = jax.jit(jax.vmap(compute_loss))
    assert (compute_losses(fitted, signals) <= 1.001 * compute_losses(expected, signals)).all()


if __name__ == "__main__":
    main()
