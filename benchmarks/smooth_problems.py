"""Deterministic smooth problems, split into a tuning half and a held-out half."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

from benchmarks.cutest import load_cutest_problem

# The CUTEst problems were sorted by boundedness, size and name, and assigned to the two halves in
# turn before any solver ran. HELIX, MISRA1ALS and SNAIL are regression tests, so they are tuned on.
TUNING = """
    AKIVA CLIFF DANIWOODLS EXPFIT JENSMP MISRA1ALS SNAIL BARD CHWIRUT2LS ENGVAL2 HELIX
    RAT42LS BROWNDEN OSBORNEA PALMER5C TRIGON1 WATSON CHNROSNB TOINTGOR LUKSAN17LS QING VARDIM
    EDENSCH WOODS BDQRTIC CRAGGLVY FREUROTH FMINSURF
    HS1 LOGROS HS38 PALMER2B BIGGS5 PALMER4A HS110 HATFLDC DIAGPQB NONSCOMP OBSTCLAE
    logistic_raw pinn_poisson
""".split()  # noqa: SIM905
HELD_OUT = """
    BEALE BROWNBS CUBE DENSCHNF HAIRY MEXHAT ROSENBR SISSER BOX3 DENSCHND GROWTHLS HATFLDD
    ALLINITU KOWOSB BIGGS6 HEART8LS OSBORNEB HATFLDGLS ERRINROS LUKSAN13LS LUKSAN21LS ARGTRIGLS
    GENROSE DIXMAANE1 ARWHEAD BROYDN3DLS DQRTIC LIARWHD POWER
    HS5 HATFLDB PALMER1 QINGB HART6 AIRCRFTB JNLBRNG1 BQPGABIM EXPLIN TORSION1
    logistic_digits pinn_oscillator
""".split()  # noqa: SIM905


class Problem(NamedTuple):
    """A loss of one flat vector. `target` is the loss to reach where no solver converges."""

    loss: Callable
    start: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray] | None = None
    target: float | None = None


def build_logistic_regression(features, labels):
    features = np.c_[features, np.ones(len(features))]

    def compute_loss(w):
        return optax.sigmoid_binary_cross_entropy(features @ w, labels).mean() + 5e-4 * w @ w

    return Problem(compute_loss, np.zeros(features.shape[1]))


def build_digit_parity_regression():
    pixels, digits = datasets.load_digits(return_X_y=True)
    return build_logistic_regression(pixels / 16, digits % 2)


def build_pinn(compute_residual, compute_boundary_loss, width=16):
    """A 1-16-16-1 tanh network for a second-order ODE on [0, 1], with 64 collocation points."""
    rng, points = np.random.default_rng(0), np.linspace(0, 1, 64)
    layers = [
        (rng.normal(size=(rows, columns)) / np.sqrt(rows), np.zeros(columns))
        for rows, columns in ((1, width), (width, width), (width, 1))
    ]
    start, unravel = jax.flatten_util.ravel_pytree(layers)

    def compute_loss(flat_weights):
        *hidden, (output_kernel, output_bias) = unravel(flat_weights)

        def predict(t):
            activations = 2 * t[None] - 1
            for kernel, bias in hidden:
                activations = jnp.tanh(activations @ kernel + bias)
            return (activations @ output_kernel + output_bias)[0]

        derivatives = predict, jax.jacfwd(predict), jax.jacfwd(jax.jacfwd(predict))
        u, du, ddu = (jax.vmap(derivative)(points) for derivative in derivatives)
        return jnp.mean(compute_residual(points, u, du, ddu) ** 2) + compute_boundary_loss(u, du)

    return Problem(compute_loss, np.asarray(start), target=1e-5)


MODELS = {
    "logistic_raw": lambda: build_logistic_regression(
        *datasets.load_breast_cancer(return_X_y=True)
    ),
    "logistic_digits": build_digit_parity_regression,
    "pinn_poisson": lambda: build_pinn(
        lambda t, u, du, ddu: ddu / (4 * np.pi) ** 2 + jnp.sin(4 * np.pi * t),
        lambda u, du: u[0] ** 2 + u[-1] ** 2,
    ),
    "pinn_oscillator": lambda: build_pinn(
        lambda t, u, du, ddu: (ddu + 2 * du) / 100 + u,
        lambda u, du: (u[0] - 1) ** 2 + (du[0] / 10) ** 2,
    ),
}


def load_problem(name):
    """Build a problem. Its constants have the default float dtype at the time of the call."""
    return MODELS[name]() if name in MODELS else Problem(*load_cutest_problem(name))
