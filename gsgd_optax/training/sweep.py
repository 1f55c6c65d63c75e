"""A grid of hyperparameters, trained in parallel under `vmap`."""

import functools
import itertools
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from gsgd_optax.core.trees import Tree
from gsgd_optax.core.validation import as_optimizer, check_count
from gsgd_optax.training import probes, sharding
from gsgd_optax.training.callbacks import make_progress_bar
from gsgd_optax.training.data.inputs import open_source
from gsgd_optax.training.model import Variables, split_model
from gsgd_optax.training.objective import Objective
from gsgd_optax.training.parallel_runs import train_parallel_runs
from gsgd_optax.training.result import DivergenceError, FitResult
from gsgd_optax.training.train_step import init_optimizer


@dataclass(frozen=True, eq=False)
class SweepResult:
    r"""What `sweep` returns. `best` is the run with the lowest final loss $F(W)$.

    `best_hyperparams` is that run's point of the grid.

    Attributes:
        results: One `FitResult` for each point of the grid. A run that diverged has `diverged`
            set, and ends at its last finite epoch.
        hyperparams: The points as dicts, in the same order. The grid's last name varies fastest.
        losses: Each run's final loss over all the data, and infinity if it diverged.

    Examples:
        >>> p = gx.problems.least_squares()
        >>> grid = {"learning_rate": [1, 1e3]}
        >>> runs = gx.sweep(p.loss, p.params, p.data, gx.sgd, grid, epochs=30)
        >>> [result.diverged for result in runs.results]
        [False, True]
    """

    results: list[FitResult] = field(repr=False)
    hyperparams: list[dict[str, Any]]
    losses: np.ndarray

    @property
    def best(self) -> FitResult:
        return self.results[int(np.argmin(self.losses))]

    @property
    def best_hyperparams(self) -> dict[str, Any]:
        return self.hyperparams[int(np.argmin(self.losses))]


def sweep(
    loss_fn: Callable[..., Any],
    params: Tree,
    data: Any,
    make_optimizer: Callable[..., Any],
    grid: Mapping[str, Sequence[Any]],
    *,
    epochs: int,
    batch_size: int | None = None,
    accumulation_steps: int = 1,
    batch_weight: Callable[[Tree], Any] | None = None,
    seed: int = 0,
    shuffle: bool = True,
    model_state: Tree = None,
    has_aux: bool = False,
    trainable: Any = None,
    max_parallel: int | None = None,
    progress: bool | None = None,
) -> SweepResult:
    r"""Train a model at every point $h$ of a grid of hyperparameters, to find $\arg\min_h F(W_h)$.

    The runs train in parallel on the same batches. The arguments that are not listed here mean
    the same as in `fit`, except that `data` cannot be a generator.

    Args:
        make_optimizer: A function such as `gx.adam` that returns an optimizer. It is called with
            one keyword argument for each name in `grid`.
        grid: For each name, a list of values. Every combination is trained. Runs that differ only
            in lists with floats share one compilation, under `vmap`. Each value of any other list
            (integers, booleans, None) is compiled separately.
        max_parallel: The most runs to train at once. By default, what fits in half the memory.

    Raises:
        DivergenceError: If every run diverges. Its `result` is the `SweepResult`.

    Examples:
        >>> p = gx.problems.least_squares()
        >>> grid = {"learning_rate": [0.01, 0.1, 1.0, 10.0]}
        >>> gx.sweep(p.loss, p.params, p.data, gx.sgd, grid, epochs=50).best_hyperparams
        {'learning_rate': 1.0}
    """
    check_count(0, epochs=epochs)
    if max_parallel is not None:
        check_count(max_parallel=max_parallel)
    axes = _read_grid(grid)
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    for point in points:  # Only Python numbers can be checked for their range.
        as_optimizer(make_optimizer(**point), "what make_optimizer returns")
    model, variables = split_model(loss_fn, params, model_state, trainable, has_aux, batch_weight)
    trace_loss = functools.partial(Objective, model, sharding.get_array_types(variables), None)
    source = open_source(data, batch_size, accumulation_steps, shuffle, seed, trace_loss)
    if source.iterator is not None:
        raise TypeError(
            f"sweep reads data several times, but a {type(data).__name__} can be read only once: "
            "pass a list of batches, or a data loader."
        )
    batch_type = source.get_batch_type()
    objective = trace_loss(batch_type)
    variables = objective.match_mutable_type(variables)
    if accumulation_steps > 1:
        probes.check_mean_of_parts(objective, source, variables)

    traced_names = [name for name, values in axes.items() if _is_traced(values)]
    groups: dict[Any, list[int]] = {}
    for index, point in enumerate(points):
        key = tuple(id(x) for name, x in point.items() if name not in traced_names)
        groups.setdefault(key, []).append(index)

    outcomes: dict[int, tuple[FitResult, float]] = {}
    with make_progress_bar(progress, epochs * len(points), 0, "epoch") as bar:
        for members in groups.values():
            first = points[members[0]]
            static = {name: x for name, x in first.items() if name not in traced_names}
            limit = max_parallel or _estimate_max_run_count(
                objective, variables, batch_type, make_optimizer(**first)
            )
            run_count = math.ceil(len(members) / math.ceil(len(members) / limit))
            make_member = functools.partial(make_optimizer, **static)
            for start in range(0, len(members), run_count):
                indices = members[start : start + run_count]
                padded = indices + indices[-1:] * (run_count - len(indices))  # One compilation.
                values = {n: np.array([points[i][n] for i in padded], float) for n in traced_names}
                on_epoch = functools.partial(bar.update, len(indices))
                runs = train_parallel_runs(
                    objective, source, variables, make_member, run_count, values, epochs, on_epoch
                )
                outcomes |= zip(indices, runs, strict=False)

    results, losses = zip(*(outcomes[i] for i in range(len(points))), strict=True)
    outcome = SweepResult(list(results), points, np.array(losses))
    if np.isinf(outcome.losses).all():
        raise DivergenceError(
            f"Every run of the sweep diverged: try lower learning rates than {axes}", outcome
        )
    return outcome


def _read_grid(grid: Mapping[str, Any]) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping) or not grid:
        raise ValueError(
            f"grid must be a dict such as {{'learning_rate': [0.1, 1.0]}}, got {grid!r}"
        )
    for name, values in grid.items():
        is_list = isinstance(values, list | tuple | range) or np.ndim(values) == 1
        if not is_list or not len(values):
            raise ValueError(f"grid[{name!r}] must be a list of at least one value, got {values!r}")
    array_type = jax.Array | np.generic
    return {
        name: [x.item() if isinstance(x, array_type) and x.ndim == 0 else x for x in values]
        for name, values in grid.items()
    }


def _is_traced(values: list[Any]) -> bool:
    is_numeric = all(isinstance(x, numbers.Real) and not isinstance(x, bool) for x in values)
    return is_numeric and any(isinstance(x, float) for x in values)


def _estimate_max_run_count(
    objective: Objective, variables: Variables, batch_type: Tree, optimizer: Any
) -> int:
    """Return the number of runs that fit in half of the free memory."""

    def trace_step(variables: Variables, frozen: Any, batch: Tree) -> tuple[Tree, Tree]:
        def compute_loss(weights: Tree) -> Any:
            changed = variables._replace(weights=weights)
            return objective.model.compute_loss(changed, frozen, batch, jax.random.key(0))

        activations = jax.vjp(compute_loss, variables.weights, has_aux=True)[1]
        return (variables, init_optimizer(optimizer, variables.weights)), activations

    types = jax.eval_shape(trace_step, variables, objective.model.frozen, batch_type)
    state_bytes, activation_bytes = map(sharding.count_bytes, types)
    # The last finite epoch, the current one, and the temporary arrays of a step.
    return max(1, _get_free_bytes() // 2 // (3 * state_bytes + 2 * activation_bytes))


def _get_free_bytes() -> int:
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 2**33
