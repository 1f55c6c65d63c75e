"""What training returns, also when it stops early."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import optax

from gsgd_optax.core.trees import Tree
from gsgd_optax.training.data.stream_source import StreamSource
from gsgd_optax.training.run_state import RunState
from gsgd_optax.training.task import Task


class Continuation(NamedTuple):
    """What `resume=` needs. `source` is set if the data is an iterator, which cannot restart."""

    run: RunState
    settings: dict[str, Any]
    source: StreamSource | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Continuation, (self.run, self.settings)  # A generator cannot be pickled.


@dataclass(frozen=True, eq=False)
class FitResult:
    r"""The outcome of `fit` after $K$ steps. Pass it as `resume=` to continue the run.

    Attributes:
        params: The iterate $W_K$ to evaluate and deploy. It has been through `eval_params`.
        train_params: The weights that go with `opt_state`, to continue training from.
        opt_state: The optimizer's state.
        model_state: The last model state, or None.
        history: Arrays with one entry for each epoch or, if there is a `step` column, for each
            logged step: `loss` and the metrics of `has_aux`, as means over the samples since the
            previous entry; `learning_rate`, where known; and what `eval_fn` returned.
        epochs: The number of complete epochs since the start of the run.
        steps: $K$, counted from the start of the run.
        stop_reason: `"epochs"`, `"steps"`, `"data_exhausted"`, `"tol"`, `"grad_tol"`,
            `"early_stopping"`, `"callback"` or `"sigterm"`. In an exception's `result` it is
            `"diverged"`, `"interrupted"` or `"error"`.
        diverged: Whether `stop_reason` is `"diverged"`.
        best_params: With `best_metric`, the params of the best evaluation. Otherwise None.
        best_model_state: The model state of that evaluation.
        best_step: The step of that evaluation.

    Examples:
        >>> problem = gx.problems.least_squares()
        >>> result = gx.fit(problem.loss, problem.params, problem.data, gx.sgd(0.1), epochs=3)
        >>> result.stop_reason, sorted(result.history), result.history["loss"].shape
        ('epochs', ['learning_rate', 'loss'], (3,))
    """

    params: Tree = field(repr=False)
    train_params: Tree = field(repr=False)
    opt_state: optax.OptState = field(repr=False)
    model_state: Tree = field(repr=False)
    history: dict[str, np.ndarray] = field(repr=False)
    epochs: int
    steps: int
    stop_reason: str
    diverged: bool
    best_params: Tree = field(repr=False)
    best_model_state: Tree = field(repr=False)
    best_step: int | None
    _continuation: Continuation = field(repr=False)


class DivergenceError(FloatingPointError):
    r"""The loss or the weights became $\pm\infty$ or NaN. `result` holds the last finite state.

    Examples:
        >>> problem = gx.problems.least_squares()
        >>> try:
        ...     gx.fit(problem.loss, problem.params, problem.data, gx.sgd(100.0), epochs=99)
        ... except gx.DivergenceError as error:
        ...     print(jnp.isfinite(error.result.params).all())
        True
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def make_result(
    task: Task, continuation: Continuation, stop_reason: str, reported: RunState | None = None
) -> FitResult:
    """`reported` is `continuation.run` plus a final row, which a longer run would not have."""
    run = reported or continuation.run

    def merge_variables(variables: Any) -> tuple[Tree, Tree]:
        return task.model.merge_variables(variables, task.frozen, prefers_host=True)

    params, model_state = merge_variables(run.train_state.get_eval_variables())
    best_params, best_model_state = (
        merge_variables(run.best.variables) if run.best else (None, None)
    )
    return FitResult(
        params=params,
        train_params=merge_variables(run.train_state.variables)[0],
        opt_state=run.train_state.opt_state,
        model_state=model_state,
        history={name: column.copy() for name, column in run.history.get_columns().items()},
        epochs=run.position.epoch,
        steps=run.position.step,
        stop_reason=stop_reason,
        diverged=stop_reason == "diverged",
        best_params=best_params,
        best_model_state=best_model_state,
        best_step=run.best.step if run.best else None,
        _continuation=continuation,
    )
