"""What training returns, also when it stops early."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import optax

from gsgd_optax.core.trees import Tree
from gsgd_optax.training.data.chunk import BatchSource
from gsgd_optax.training.run_state import RunState
from gsgd_optax.training.task import Task


class Continuation(NamedTuple):
    """What `resume=` needs. The last two are set for an iterator, which cannot restart."""

    run: RunState
    settings: dict[str, Any]
    checksum: int | None = None
    source: BatchSource | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Continuation, self[:-1]  # A generator cannot be pickled.


@dataclass(frozen=True, eq=False)
class FitResult:
    r"""The outcome of `fit` after $K$ steps. Pass it as `resume=` to continue the run.

    Attributes:
        params: The iterate $W_K$ to evaluate and deploy. It has been through `eval_params`, and
            an NNX or Equinox model is in evaluation mode.
        train_params: The weights that go with `opt_state`, to continue training from.
        opt_state: The optimizer's state.
        model_state: The last model state, or None.
        history: Arrays with one entry for each epoch or, if there is a `step` column, for each
            logged step: `loss` and the metrics of `has_aux`, as weighted means since the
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


def make_result(task: Task, run: RunState, final_run: RunState, stop_reason: str) -> FitResult:
    """`final_run` is `run` plus a last row and evaluation, which a longer run would not have."""
    model, state, best = task.model, run.train_state, final_run.best
    params, model_state = model.export_variables(state.get_eval_variables(), task.frozen)
    best_params, best_model_state = (
        model.export_variables(best.variables, task.frozen) if best else (None, None)
    )
    continuation, source = Continuation(run, task.describe_settings(state)), task.source
    if source.iterator is not None:
        continuation = continuation._replace(checksum=source.compute_checksum(), source=source)
    return FitResult(
        params=params,
        train_params=model.merge_variables(state.variables, task.frozen, prefers_host=True)[0],
        opt_state=state.opt_state,
        model_state=model_state,
        history={name: x.copy() for name, x in final_run.history.get_columns().items()},
        epochs=run.position.epoch,
        steps=run.position.step,
        stop_reason=stop_reason,
        diverged=stop_reason == "diverged",
        best_params=best_params,
        best_model_state=best_model_state,
        best_step=best.step if best else None,
        _continuation=continuation,
    )
