"""What training returns, also when it stops early."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import optax

from gsgd_optax.core.trees import Tree
from gsgd_optax.training.data.chunk import BatchSource
from gsgd_optax.training.model import Model
from gsgd_optax.training.run_state import RunState, describe_settings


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
    r"""What `fit` returns: the weights $W_K$ after $K$ steps, and the history of the run.

    Pass it to `fit` as `resume=` to continue the run.

    Attributes:
        params: The trained model, to evaluate and deploy. It has the type of the `params` that
            you passed, and an NNX or Equinox model is in evaluation mode.
        train_params: The weights that go with `opt_state`, to continue training from. They differ
            from `params` if the optimizer averages the weights or looks ahead (see `eval_params`).
        opt_state: The optimizer's state.
        model_state: The last model state, or None.
        history: A dict of arrays of equal length, with one entry for each epoch. If it has the key
            `step`, there is one entry for each logged step instead. `loss` and the metrics of
            `has_aux` are means since the previous entry. It also has what `eval_fn` returned, and
            `learning_rate` if the optimizer's state records it.
        epochs: The number of complete epochs since the start of the run.
        steps: The number of optimizer steps since the start of the run.
        stop_reason: Why the run ended: `"epochs"`, `"steps"`, `"data_exhausted"`, `"tol"`,
            `"grad_tol"`, `"early_stopping"`, `"callback"` or `"sigterm"`. In an exception's
            `result` it is `"diverged"`, `"interrupted"` or `"error"`.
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
    model: Model, source: BatchSource, run: RunState, final_run: RunState, stop_reason: str
) -> FitResult:
    """`final_run` is `run` plus a last row and evaluation, which a longer run would not have."""
    state, best = run.train_state, final_run.best
    params, model_state = model.export_variables(state.get_eval_variables())
    best_params, best_model_state = model.export_variables(best.variables) if best else (None, None)
    continuation = Continuation(run, describe_settings(source, state))
    if source.iterator is not None:
        continuation = continuation._replace(checksum=source.compute_checksum(), source=source)
    history = {name: x.copy() for name, x in final_run.history.get_columns().items()}
    if "step" in history and np.array_equal(history["step"], history["step"].round()):
        history["step"] = history["step"].astype(int)  # Rows from epochs have NaN there.
    return FitResult(
        params=params,
        train_params=model.merge_variables(state.variables)[0],
        opt_state=state.opt_state,
        model_state=model_state,
        history=history,
        epochs=run.position.epoch,
        steps=run.position.step,
        stop_reason=stop_reason,
        diverged=stop_reason == "diverged",
        best_params=best_params,
        best_model_state=best_model_state,
        best_step=best.step if best else None,
        _continuation=continuation,
    )
