"""`fit`: argument checks, and the assembly of a training loop."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import optax
from jax.sharding import Mesh

from gsgd_optax.core.trees import Tree
from gsgd_optax.core.validation import as_optimizer, check_count, check_nonnegative
from gsgd_optax.training import probes, sharding, start
from gsgd_optax.training.callbacks import Monitor, show_progress
from gsgd_optax.training.data.chunk import BatchSource
from gsgd_optax.training.data.inputs import open_source
from gsgd_optax.training.divergence import DivergenceRule
from gsgd_optax.training.loop import Callback, TrainingLoop
from gsgd_optax.training.model import split_model
from gsgd_optax.training.objective import Objective
from gsgd_optax.training.result import FitResult, make_result
from gsgd_optax.training.run_state import RunState
from gsgd_optax.training.schedule import Schedule
from gsgd_optax.training.signals import SignalHandler
from gsgd_optax.training.train_step import TrainStep

# Weights and optimizer state above this size are updated in place, and no earlier state is kept.
IN_PLACE_BYTES = 32 * 2**20


def fit(
    loss_fn: Callable[..., Any],
    params: Tree,
    data: Any,
    optimizer: Any,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    accumulation_steps: int = 1,
    batch_weight: Callable[[Tree], Any] | None = None,
    seed: int = 0,
    shuffle: bool = True,
    model_state: Tree = None,
    has_aux: bool = False,
    trainable: Any = None,
    callbacks: Sequence[Callable[[int, dict[str, Any]], Any]] = (),
    log_every: int | None = None,
    eval_fn: Callable[..., Any] | None = None,
    eval_every: int | None = None,
    best_metric: str | None = None,
    best_mode: Literal["min", "max"] = "min",
    early_stopping_rounds: int | None = None,
    tol: float | None = None,
    grad_tol: float | None = None,
    resume: FitResult | None = None,
    opt_state: optax.OptState = None,
    donate: bool = False,
    mesh: Mesh | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    checkpoint_every_steps: int | None = None,
    allow_changes: Collection[str] = (),
    progress: bool | None = None,
) -> FitResult:
    r"""Train a model: minimize the mean loss $F(W) = \frac1N \sum_n f_n(W)$ over the data.

    Pass a loss function, the initial weights, the data, an optimizer, and either `epochs` or
    `steps`. Every other argument is optional. The trained weights are the result's `params`.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the mean loss of a batch. `has_aux` and
            `model_state` change this signature.
        params: The initial weights: any pytree, an Equinox model or an NNX model. Its float and
            complex arrays are trained. Your copy is not modified.
        data: Either a pytree of arrays with one row for each sample, such as `(x, y)`, or any
            iterable of batches. Arrays may be larger than the device's memory.
        optimizer: Any optax optimizer. It receives those of the extra arguments `value`, `grad`,
            `grad_point`, `value_fn`, `obj_fn` and `grad_fn` that it accepts.
        epochs: The number of passes over `data`. A resumed run counts its earlier epochs too.
        steps: The number of optimizer steps. A resumed run counts its earlier steps too.
        batch_size: For arrays, the number of samples in a batch. By default all samples are one
            batch. An epoch's last batch may be shorter.
        accumulation_steps: The number of consecutive batches whose mean gradient makes one step.
            For arrays without `batch_size`, the samples are split into this many parts.
        batch_weight: `batch_weight(batch)` returns the number of terms that the loss averages,
            such as the count of unmasked tokens. Accumulated gradients and logged means are
            weighted by it, and a batch of weight 0 is skipped. By default the number of samples.
        seed: The seed for the order of the samples, and for the keys that `loss_fn` receives.
        shuffle: Whether arrays are shuffled before each epoch.
        model_state: State that the loss updates from batch to batch, such as batch statistics.
            The loss is then `loss_fn(params, model_state, batch, key) -> (loss, model_state)`,
            with a new random key for each batch.
        has_aux: Whether `loss_fn` returns `(loss, metrics)`, with a dict of metrics to log. With
            `model_state` it returns `(loss, (model_state, metrics))`.
        trainable: The leaves to train: an NNX filter, a prefix of `params` with booleans, or a
            function that returns one. The others get no gradient, optimizer state or copy.
        callbacks: Functions that are called as `callback(step, metrics)` for each row of the
            history. `metrics` is that row as a dict, such as `{"loss": 0.3, "grad_norm": 1.2}`.
            A callback stops the run by returning a truthy value.
        log_every: The number of steps between rows of the history. By default 100 if you pass
            `steps` or `eval_every`, and otherwise one epoch.
        eval_fn: `eval_fn(params)`, or `eval_fn(params, model_state)`, evaluates the model. A dict
            that it returns is added to the history, and any other value is stored as `eval`. A
            name that training already uses gets a prefix: `loss` becomes `eval_loss`.
        eval_every: The number of steps between evaluations. By default one epoch if you pass
            `epochs`. The end of a run is always evaluated.
        best_metric: The name of a scalar from `eval_fn`. The weights with its best value are kept
            as the result's `best_params`.
        best_mode: Whether the best value of `best_metric` is its minimum or its maximum.
        early_stopping_rounds: Stop after this many evaluations in which `best_metric` has not
            improved.
        tol: Stop once an epoch changes the loss by at most `tol * |loss|`.
        grad_tol: Stop once no entry of the gradient exceeds this in magnitude. It needs arrays
            without `batch_size`. If the optimizer has bounds, the projected gradient is used.
        resume: An earlier result, to continue exactly as if that run had been longer.
        opt_state: The optimizer's initial state, instead of `optimizer.init(params)`. With the
            state of a result, pass that result's `train_params` as `params`.
        donate: Whether `fit` may overwrite the arrays of `params`, `opt_state` and `resume`, which
            saves a copy of them. They are unusable afterwards.
        mesh: The devices to train on. Each batch is split over the first axis of the mesh.
        checkpoint_dir: A directory or `gs://` URL to save the run to. If it has a checkpoint,
            the run resumes from it.
        checkpoint_every: With `epochs`, the number of epochs between saves. By default 1.
        checkpoint_every_steps: The number of steps between saves. By default 1000 if you pass
            `steps`. The end of a run is always saved.
        allow_changes: What may differ from the run in the checkpoint: any of `"data"`, `"loss"`,
            `"optimizer"` and `"frozen_params"`.
        progress: Whether to show a progress bar. By default, on a terminal and in a notebook.

    Raises:
        DivergenceError: If the loss or the weights stop being finite. Its `result` attribute is
            the run so far. Any other exception during training has that attribute too, also
            `KeyboardInterrupt`.

    Examples:
        >>> x = jnp.arange(10.0) / 10
        >>> loss = lambda w, batch: jnp.mean((w * batch[0] - batch[1]) ** 2)
        >>> result = gx.fit(loss, jnp.zeros(()), (x, 3 * x), gx.sgd(0.5), epochs=20, batch_size=4)
        >>> print(result.params)
        3.000
    """
    schedule = Schedule(
        epochs, steps, log_every, eval_every, checkpoint_every, checkpoint_every_steps
    )
    _check_arguments(optimizer, callbacks, resume, opt_state)
    _check_evaluation(eval_fn, eval_every, best_metric, best_mode, early_stopping_rounds)
    if checkpoint_every_steps is not None and checkpoint_dir is None:
        raise ValueError(f"{checkpoint_every_steps=} needs checkpoint_dir: pass both or neither.")
    model, variables = split_model(loss_fn, params, model_state, trainable, has_aux, batch_weight)
    mesh = sharding.resolve_mesh(mesh, (variables.weights, model.frozen))
    signals = SignalHandler(handles_sigterm=checkpoint_dir is not None)
    with sharding.use_mesh(mesh), contextlib.ExitStack() as stack:
        variables, model.frozen = sharding.put_on_mesh(mesh, (variables, model.frozen))
        trace_loss = functools.partial(Objective, model, sharding.get_array_types(variables), mesh)
        live_source = resume._continuation.source if resume else None
        source = open_source(
            data, batch_size, accumulation_steps, shuffle, seed, trace_loss, mesh, live_source
        )
        source.step_limit = steps
        _check_tolerances(tol, grad_tol, source, schedule)
        objective, run = start.init_run(trace_loss, source, variables, optimizer, opt_state)

        checkpointer = None
        if checkpoint_dir is not None:
            from gsgd_optax.training.checkpoints.checkpointer import Checkpointer

            checkpointer = Checkpointer(
                checkpoint_dir, schedule, objective, source, optimizer, allow_changes, signals
            )
            stack.enter_context(checkpointer.open_directory())
        if resume or (checkpointer and checkpointer.has_checkpoints()):
            state_type = sharding.get_array_types(run.train_state)
            del run  # Frees its memory for the state that replaces it.
            run = start.continue_run(state_type, source, schedule, resume, checkpointer)
        if run.position.step == 0 and accumulation_steps > 1:
            probes.check_mean_of_parts(objective, source, run.train_state.variables)

        is_in_place = sharding.count_bytes(run.train_state) > IN_PLACE_BYTES
        if is_in_place:
            inputs = variables, opt_state, resume and resume._continuation.run.train_state
            protected = start.find_buffer_addresses((model.frozen, None if donate else inputs))
            del inputs, params, model_state, opt_state, resume, variables
            start.separate_buffers(run, protected)

        step_tol, epoch_tol = (tol, None) if source.epoch_length == 1 else (None, tol)
        logs_grad_norm = bool(callbacks) or not schedule.has_epoch_rows
        step = TrainStep(objective, optimizer, is_in_place, logs_grad_norm, step_tol, grad_tol)
        intervals = (
            schedule.evaluation if eval_fn is not None else None,
            schedule.checkpoint if checkpointer else None,
            schedule.log if callbacks or epoch_tol is not None else None,
        )
        rule = DivergenceRule(run, mesh)
        loop = TrainingLoop(run, source, step, schedule, intervals, rule, signals)
        evaluation = eval_fn, best_metric, best_mode, early_stopping_rounds
        monitor = Monitor(step, schedule, run.position.step, callbacks, *evaluation, tol)
        progress_bar = stack.enter_context(show_progress(progress, schedule, run.position))
        get_result = functools.partial(make_result, model, source, run)
        with signals.install_handlers():
            try:
                event = loop.run_until_stopped([monitor, checkpointer, progress_bar])
                return get_result(event.final_run or run, str(event.stop_reason))
            except BaseException as error:
                _attach_result(error, loop, get_result, checkpointer)
                raise


def _attach_result(
    error: BaseException,
    loop: TrainingLoop,
    get_result: Callable[[RunState, str], FitResult],
    checkpointer: Callback | None,
) -> None:
    """Set `error.result` to the run so far, and save that run if it is finite."""
    event, is_finite = loop.recover_run(error)
    if event is None:
        vars(error)["result"] = None
        error.add_note("The device failed during an in-place step, so .result is None.")
        return
    vars(error)["result"] = get_result(event.final_run or event.run, str(event.stop_reason))
    if event.stop_reason != "interrupted":
        step = event.run.position.step
        error.add_note(f"This exception's .result holds the run after step {step}.")
    if checkpointer and is_finite:
        try:
            checkpointer(event)
        except Exception as save_error:
            error.add_note(f"The final checkpoint was not saved: {save_error!r}")


def _check_arguments(optimizer: Any, callbacks: Any, resume: Any, opt_state: Any) -> None:
    as_optimizer(optimizer)
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions (step, metrics), got {callbacks!r}")
    if not isinstance(resume, FitResult | None):
        raise TypeError(f"resume must be what fit returned, got {type(resume).__name__}")
    if resume is not None and opt_state is not None:
        raise ValueError("resume has its own optimizer state: pass either resume or opt_state.")


def _check_evaluation(
    eval_fn: Any, eval_every: Any, best_metric: Any, best_mode: Any, early_stopping_rounds: Any
) -> None:
    if eval_fn is not None and not callable(eval_fn):
        raise TypeError(f"eval_fn must be a function of params, got {eval_fn!r}")
    if eval_every is not None and eval_fn is None:
        raise ValueError(f"{eval_every=} has no effect without eval_fn: pass both or neither.")
    if best_mode not in ("min", "max"):
        raise ValueError(f"best_mode must be 'min' or 'max', got {best_mode!r}")
    if best_metric is not None and eval_fn is None:
        raise ValueError(f"{best_metric=} needs an eval_fn that returns it.")
    if early_stopping_rounds is not None:
        check_count(early_stopping_rounds=early_stopping_rounds)
        if best_metric is None:
            raise ValueError(
                f"{early_stopping_rounds=} needs best_metric, the name of a value that eval_fn "
                "returns."
            )


def _check_tolerances(tol: Any, grad_tol: Any, source: BatchSource, schedule: Schedule) -> None:
    tolerances = {"tol": tol, "grad_tol": grad_tol}
    check_nonnegative.constant(**{name: x for name, x in tolerances.items() if x is not None})
    if source.epoch_length == 1:
        return
    if grad_tol is not None:
        raise ValueError(
            f"{grad_tol=} needs the gradient of the full batch: pass arrays as data, and no "
            "batch_size."
        )
    if tol is not None and not schedule.has_epoch_rows:
        raise ValueError(
            f"{tol=} compares the losses of epochs, which is ambiguous beside steps, log_every or "
            "eval_every: pass only epochs, or use early_stopping_rounds."
        )
