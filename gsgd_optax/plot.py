"""Plots of training runs. Each draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gsgd_optax.extras import needs_extra
from gsgd_optax.training.result import FitResult
from gsgd_optax.training.sweep import SweepResult

__all__ = ["convergence", "learning_rates", "paths", "sweep"]

Runs = FitResult | Mapping[str, Any]


def _resolve_axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    with needs_extra("plot"):
        import matplotlib.pyplot as plt
    return plt.subplots(figsize=(6.4, 4.2), layout="constrained")[1]


def _plot_curves(runs: Runs, key: str, shift: float, label: str, ax: Any) -> Any:
    ax = _resolve_axes(ax)
    named_runs = runs if isinstance(runs, Mapping) else {"": runs}
    results = [run for run in named_runs.values() if isinstance(run, FitResult)]
    is_by_step = any("step" in result.history for result in results)
    for name, run in named_runs.items():
        if isinstance(run, FitResult) and key not in run.history:
            raise ValueError(f"history has no {key!r}: choose from {list(run.history)}")
        values = np.asarray(run.history[key] if isinstance(run, FitResult) else run) - shift
        positions = np.arange(1, len(values) + 1)
        if is_by_step and isinstance(run, FitResult):
            positions = run.history.get("step", positions * run.steps / max(1, run.epochs))
            is_logged = ~np.isnan(values.reshape(len(values), -1)).all(1)  # Evaluations have gaps.
            positions, values = positions[is_logged], values[is_logged]
        ax.plot(positions, values, label=name)
    if any((line.get_ydata() > 0).any() for line in ax.lines):
        ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="step" if is_by_step else "epoch", ylabel=label)
    ax.grid(alpha=0.3)
    if isinstance(runs, Mapping):
        ax.legend()
    return ax


def convergence(
    runs: Runs, *, minimum: float | None = None, key: str = "loss", ax: Any = None
) -> Any:
    r"""Plot $F(W_k)$, or the gap $F(W_k) - F^*$ if `minimum` is given, on a log scale.

    `runs` is a `fit` result, or a dict from labels to results or to arrays of losses. `key`
    selects another column of each result's `history`.

    Examples:
        >>> ax = gx.plot.convergence({"slow": [3.0, 2.5], "fast": [3.0, 2.1]}, minimum=2.0)
        >>> print(ax.lines[0].get_ydata())
        [1. 0.5]
    """
    label = key if minimum is None else f"{key} − minimum"
    return _plot_curves(runs, key, minimum or 0.0, label, ax)


def learning_rates(runs: Runs, *, ax: Any = None) -> Any:
    r"""Plot $\alpha_k$ at each row of the history, which by default is each epoch.

    Examples:
        >>> p = gx.problems.least_squares()
        >>> run = gx.fit(p.loss, p.params, p.data, gx.sgd(lambda k: 1 / 2**k), epochs=3)
        >>> print(gx.plot.learning_rates(run).lines[0].get_ydata())
        [1. 0.5 0.25]
    """
    return _plot_curves(runs, "learning_rate", 0.0, r"learning rate $\alpha_k$", ax)


def paths(f: Callable[[jax.Array], jax.Array], runs: Mapping[str, Any], *, ax: Any = None) -> Any:
    r"""Plot paths $W_0, W_1, \dots$, each of shape (steps, 2), over the contours of `f`.

    Examples:
        >>> ax = gx.plot.paths(gx.problems.rosenbrock().value, {"straight": [[-1, 1], [1, 1]]})
        >>> ax.get_legend().texts[0].get_text()
        'straight'
    """
    lines = {name: np.asarray(path, float) for name, path in runs.items()}
    if not lines or any(line.ndim != 2 or line.shape[1] != 2 for line in lines.values()):
        found = {name: line.shape for name, line in lines.items()}
        raise ValueError(f"runs must map labels to arrays of shape (steps, 2), got {found}")
    ax = _resolve_axes(ax)
    points = np.concatenate([line[np.isfinite(line).all(1)] for line in lines.values()])
    margin = 0.15 * np.where(np.ptp(points, 0) > 0, np.ptp(points, 0), 1)
    x, y = np.meshgrid(*np.linspace(points.min(0) - margin, points.max(0) + margin, 200).T)
    z = np.asarray(jax.vmap(f)(jnp.stack([x.ravel(), y.ravel()], 1))).reshape(x.shape)
    levels = np.unique(np.nanquantile(z, np.linspace(0.05, 0.98, 14) ** 2))
    ax.contour(x, y, z, levels, colors="0.75", linewidths=0.7, linestyles="solid")
    for name, line in lines.items():
        ax.plot(*line.T, ".-", markersize=3, linewidth=1, label=name)
    ax.set(xlabel="$W_1$", ylabel="$W_2$")
    ax.legend()
    return ax


def sweep(result: SweepResult, along: str | None = None, *, ax: Any = None) -> Any:
    r"""Plot a sweep's final $F(W)$ along one hyperparameter, by default the first.

    There is one line for each setting of the others. Crosses at the top mark diverged runs.

    Examples:
        >>> p = gx.problems.least_squares()
        >>> runs = gx.sweep(p.loss, p.params, p.data, gx.sgd, {"learning_rate": [0.1, 1]}, epochs=5)
        >>> gx.plot.sweep(runs).get_xlabel()
        'learning_rate'
    """
    names = list(result.hyperparams[0])
    along = along or names[0]
    if along not in names:
        raise ValueError(f"along must be one of {names}, got {along!r}")
    ax = _resolve_axes(ax)
    is_numeric = all(isinstance(point[along], int | float) for point in result.hyperparams)
    lines: dict[str, list[tuple[Any, float]]] = {}
    for point, loss in zip(result.hyperparams, result.losses, strict=True):
        label = ", ".join(f"{name}={value}" for name, value in point.items() if name != along)
        position = point[along] if is_numeric else str(point[along])
        lines.setdefault(label, []).append((position, loss))
    for label, pairs in lines.items():
        x, y = map(np.array, zip(*sorted(pairs), strict=True))
        (line,) = ax.plot(x, np.where(np.isinf(y), np.nan, y), "o-", label=label)
        diverged, top_transform = x[np.isinf(y)], ax.get_xaxis_transform()
        heights = np.full(len(diverged), 0.97)
        ax.plot(diverged, heights, "x", color=line.get_color(), transform=top_transform)
    if is_numeric and min(point[along] for point in result.hyperparams) > 0:
        ax.set_xscale("log")
    ax.set(xlabel=along, ylabel="final loss", yscale="log" if result.losses.min() > 0 else "linear")
    ax.grid(alpha=0.3)
    if len(names) > 1:
        ax.legend()
    return ax
