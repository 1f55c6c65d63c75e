"""Test problems, each with the loss, initial weights and data that `fit` takes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gsgd_optax.core.trees import Tree
from gsgd_optax.core.validation import Range, check_count, check_nonnegative, check_positive

__all__ = [
    "Problem",
    "heavy_ball_cycle",
    "huber",
    "least_squares",
    "rosenbrock",
    "softmax_regression",
    "tridiagonal",
]


@dataclass(frozen=True, eq=False)
class Problem:
    r"""A loss $F(W)$, and what is known about it. Arrays are float64 if JAX's x64 mode is on.

    Attributes:
        loss: The function `loss(params, batch)`.
        params: The initial weights.
        data: The samples. A problem without data has one placeholder, which its loss ignores.
        L: An upper bound on the curvature, or None if it is unknown, as for the next three.
        mu: A lower bound on the curvature.
        optimum: The weights that minimize the loss.
        minimum: The loss at `optimum`.

    Examples:
        >>> p = gx.problems.least_squares(condition=10)
        >>> result = gx.fit(p.loss, p.params, p.data, gx.triple_momentum(p.L, p.mu), epochs=50)
        >>> print(p.value(result.params) - p.minimum < 1e-6)
        True
    """

    loss: Callable[[Tree, Tree], jax.Array]
    params: Tree
    data: Tree
    L: float | None = None
    mu: float | None = None
    optimum: Tree = None
    minimum: float | None = None

    def value(self, params: Tree) -> jax.Array:
        """The loss over all the data."""
        return self.loss(params, self.data)


def _make_problem(f: Callable[..., Any], start: Any, optimum: Any, **known: Any) -> Problem:
    """A problem with no data, whose loss is `f(params)`."""
    start, optimum = jnp.asarray(start, float), jnp.asarray(optimum, float)
    return Problem(lambda x, _: f(x), start, jnp.zeros(1), optimum=optimum, **known)


def least_squares(
    condition: float = 100.0,
    *,
    features: int = 20,
    samples: int = 200,
    noise: float = 0.0,
    seed: int = 0,
) -> Problem:
    r"""$\frac1{2N}\|XW - y\|^2$, with curvatures spaced geometrically from 1 to 1/`condition`.

    Examples:
        >>> p = gx.problems.least_squares(condition=100)
        >>> print(jnp.linalg.cond(jax.hessian(p.value)(p.params)))
        100.0
    """
    Range(1).constant(condition=condition)
    check_nonnegative.constant(noise=noise)
    check_count(2, features=features)
    check_count(features, samples=samples)
    rng = np.random.default_rng(seed)
    left = np.linalg.qr(rng.normal(size=(samples, features)))[0]
    right = np.linalg.qr(rng.normal(size=(features, features)))[0]
    x = left * np.sqrt(samples * np.geomspace(1, 1 / condition, features)) @ right
    y = x @ rng.normal(size=features) + noise * rng.normal(size=samples)
    optimum = np.linalg.lstsq(x, y)[0]

    def compute_loss(w: jax.Array, batch: Tree) -> jax.Array:
        return jnp.mean((batch[0] @ w - batch[1]) ** 2) / 2

    minimum = float(np.mean((x @ optimum - y) ** 2) / 2)
    start, data = jnp.zeros(features), (jnp.asarray(x), jnp.asarray(y))
    return Problem(compute_loss, start, data, 1.0, 1 / condition, jnp.asarray(optimum), minimum)


def softmax_regression(
    data: tuple[Any, Any] | None = None, *, l2: float = 1e-3, seed: int = 0
) -> Problem:
    r"""Mean cross-entropy of the logits $XW$, plus $\frac\lambda2 \|W\|^2$.

    `data` is the features and the integer labels. By default it is 500 points in 20 dimensions
    around 5 centres. $L = \|X\|^2/2N + \lambda$ and $\mu = \lambda$.

    Examples:
        >>> p = gx.problems.softmax_regression()
        >>> print(jnp.exp(p.value(p.params)))
        5.000
    """
    check_nonnegative.constant(l2=l2)
    if data is None:
        rng = np.random.default_rng(seed)
        labels = np.arange(500) % 5
        data = 0.5 * rng.normal(size=(5, 20))[labels] + rng.normal(size=(500, 20)), labels
    x, labels = np.asarray(data[0], np.float64), np.asarray(data[1])
    has_valid_shapes = x.ndim == 2 and labels.shape == x.shape[:1]
    if not has_valid_shapes or labels.dtype.kind not in "iu" or labels.min() < 0:
        raise ValueError(
            "data must be features of shape (N, d) and N integer labels from 0, got shapes "
            f"{x.shape} and {labels.shape} with {labels.dtype} labels"
        )

    def compute_loss(w: jax.Array, batch: Tree) -> jax.Array:
        entropy = optax.softmax_cross_entropy_with_integer_labels(batch[0] @ w, batch[1])
        return jnp.mean(entropy) + l2 / 2 * jnp.sum(w * w)

    smoothness = float(np.linalg.norm(x, 2) ** 2 / (2 * len(x)) + l2)
    start = jnp.zeros((x.shape[1], int(labels.max()) + 1))
    return Problem(compute_loss, start, (jnp.asarray(x), jnp.asarray(labels)), smoothness, l2)


def huber(delta: float) -> Problem:
    r"""$x^2/2$ for $|x| \le \delta$ and $\delta|x| - \delta^2/2$ beyond, from $x_0 = 1$.

    This is Huber's loss. It is the exact worst case of several methods after $n$ steps, such as
    gradient descent for $\delta = 1 / (2n + 1)$.

    Examples:
        >>> p = gx.problems.huber(1 / (2 * 2 + 1))
        >>> print(p.value(gx.fit(p.loss, p.params, p.data, gx.sgd(1.0), epochs=2).params))
        0.1000
    """
    check_positive.constant(delta=delta)
    f = functools.partial(optax.huber_loss, delta=delta)
    return _make_problem(f, 1, 0, L=1.0, mu=0.0, minimum=0.0)


def tridiagonal(dimension: int) -> Problem:
    r"""Nesterov's worst function, $x^TAx/8 - x_1/4$ with $A = \mathrm{tridiag}(-1,2,-1)$.

    In $T$ steps, with a dimension of $2T + 1$, no gradient method gets within $3LR^2/32(T+1)^2$ of
    the minimum, where $R$ is the distance from the start to the optimum.

    Examples:
        >>> print(gx.problems.tridiagonal(3).optimum)
        [0.75 0.5 0.25]
    """
    check_count(dimension=dimension)

    def f(x: jax.Array) -> jax.Array:
        return jnp.sum(jnp.diff(jnp.pad(x, 1)) ** 2) / 8 - x[0] / 4

    optimum = 1 - np.arange(1, dimension + 1) / (dimension + 1)
    mu, minimum = float(np.sin(np.pi / (2 * dimension + 2)) ** 2), float(-optimum[0] / 8)
    return _make_problem(f, np.zeros(dimension), optimum, L=1.0, mu=mu, minimum=minimum)


def heavy_ball_cycle() -> Problem:
    r"""The strongly convex function on which tuned heavy ball cycles (Lessard et al. 2016).

    $f'(x)$ is $25x$ below 1, $x + 24$ on $[1, 2)$ and $25x - 24$ from 2, and $x_0 = 3.3$.

    Examples:
        >>> print(jax.grad(gx.problems.heavy_ball_cycle().value)(1.5))
        25.5
    """

    def f(x: jax.Array) -> jax.Array:
        return 12.5 * x**2 - 12 * jax.nn.relu(x - 1) ** 2 + 12 * jax.nn.relu(x - 2) ** 2

    return _make_problem(f, 3.3, 0, L=25.0, mu=1.0, minimum=0.0)


def rosenbrock(dimension: int = 2) -> Problem:
    r"""$\sum_i 100\,(x_{i+1} - x_i^2)^2 + (1 - x_i)^2$, from $(-1.2, 1, -1.2, \dots)$.

    Examples:
        >>> p = gx.problems.rosenbrock()
        >>> print(p.value(p.params))
        24.20
    """
    check_count(2, dimension=dimension)

    def f(x: jax.Array) -> jax.Array:
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return _make_problem(f, np.resize([-1.2, 1.0], dimension), np.ones(dimension), minimum=0.0)
