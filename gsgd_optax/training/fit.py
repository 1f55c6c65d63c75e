"""`fit`: argument checks, and the assembly of a training loop."""

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import optax
from jax.sharding import Mesh

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.core.validation import as_optimizer, check_nonnegative
from gsgd_optax.training import callbacks as built_in
from gsgd_optax.training import probes, sharding, start
from gsgd_optax.training.divergence import DivergenceRule
from gsgd_optax.training.evaluation import EvaluationOptions, Evaluator
from gsgd_optax.training.loop import Callback, Event, TrainingLoop
from gsgd_optax.training.model import split_model
from gsgd_optax.training.result import FitResult, make_result
from gsgd_optax.training.run_state import RunState
from gsgd_optax.training.schedule import Schedule, make_schedule
from gsgd_optax.training.signals import SignalHandler
from gsgd_optax.training.task import Task, open_task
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
    r"""Minimize $F(W) = \frac1N \sum_n f_n(W)$ over arrays of samples or a stream of batches.

    Args:
        loss_fn: `loss_fn(params, batch)`, the mean loss of a batch. With `model_state` it is
            `loss_fn(params, model_state, batch, key) -> (loss, model_state)`.
        params: Any pytree, an Equinox model or an NNX model. Its float and complex arrays are
            trained. The caller's copy is not modified.
        data: A pytree of arrays that share a leading axis of samples, which may be larger than
            the device's memory, or any iterable of batches.
        optimizer: Any optax optimizer. It receives those of `value`, `grad`, `grad_point`,
            `value_fn`, `obj_fn` and `grad_fn` that it accepts.
        epochs: The number of passes over `data`, counted from the start of the run.
        steps: The number of optimizer steps, counted from the start of the run. Pass this or
            `epochs`.
        batch_size: For arrays, the samples in a batch, or None for the full batch. An epoch's last
            batch may be shorter.
        accumulation_steps: The number of consecutive batches whose mean gradient makes one step.
            The full batch is split into this many parts.
        batch_weight: `batch_weight(batch)`, the number of terms that the loss averages, such as
            the count of unmasked tokens. Accumulated gradients and logged means are weighted by
            it, and a batch of weight 0 is skipped. By default the number of samples.
        seed: Determines the permutations and the keys.
        shuffle: If false, arrays keep their order.
        model_state: State that the loss carries from batch to batch, such as batch statistics.
        has_aux: Whether `loss_fn` returns `(loss, metrics)`, with a dict of metrics. With
            `model_state` it returns `(loss, (model_state, metrics))`.
        trainable: The leaves to train: an NNX filter, a prefix of `params` with booleans, or a
            function that returns one. The others get no gradient, optimizer state or copy.
        callbacks: Each is called as `callback(step, metrics)` for every row of the history. A
            truthy return value stops the run.
        log_every: The steps between rows of the history. By default 100 with `steps` or
            `eval_every`, and otherwise one epoch.
        eval_fn: `eval_fn(params)`, or `eval_fn(params, model_state)`. The dict that it returns is
            added to the history, with `eval_` before a name such as `loss` that training uses.
            Any other value is stored as `eval`.
        eval_every: The steps between evaluations. By default one epoch with `epochs`. The end of
            a run is always evaluated.
        best_metric: The name of a scalar from `eval_fn`. The result has its `best_params`.
        best_mode: Whether the best value of `best_metric` is its minimum or its maximum.
        early_stopping_rounds: Stop after this many evaluations in which `best_metric` has not
            improved.
        tol: Stop once an epoch changes the loss by at most `tol * |loss|`.
        grad_tol: For the full batch, stop once no entry of the projected gradient exceeds this
            in magnitude.
        resume: An earlier result, to continue exactly as if that run had been longer.
        opt_state: The optimizer's initial state, in place of `optimizer.init(params)`. A result's
            state goes with its `train_params`.
        donate: Whether `fit` may overwrite the arrays of `params`, `opt_state` and `resume`, which
            saves a copy of them. They are unusable afterwards.
        mesh: Split each batch over the first axis of this mesh.
        checkpoint_dir: Save to this directory or `gs://` URL, and resume from its checkpoint.
        checkpoint_every: With `epochs`, the epochs between saves. By default 1.
        checkpoint_every_steps: The steps between saves. By default 1000 with `steps`. The end of
            a run is always saved.
        allow_changes: What may differ from the checkpoint: any of `"data"`, `"loss"`,
            `"optimizer"` and `"frozen_params"`.
        progress: Whether to show a progress bar. By default, on a terminal and in a notebook.

    Raises:
        DivergenceError: If the loss or the weights stop being finite. This and any other exception
            after the start of training, `KeyboardInterrupt` included, has the run as `result`.

    Examples:
        >>> x = jnp.arange(10.0) / 10
        >>> loss = lambda w, batch: jnp.mean((w * batch[0] - batch[1]) ** 2)
        >>> result = gx.fit(loss, jnp.zeros(()), (x, 3 * x), gx.sgd(0.5), epochs=20, batch_size=4)
        >>> print(result.params)
        3.000
    """
    schedule = make_schedule(
        epochs=epochs,
        steps=steps,
        log_every=log_every,
        eval_every=eval_every,
        checkpoint_every=checkpoint_every,
        checkpoint_every_steps=checkpoint_every_steps,
        has_eval_fn=eval_fn is not None,
        has_checkpoint_dir=checkpoint_dir is not None,
    )
    evaluation = EvaluationOptions(eval_fn, best_metric, best_mode, early_stopping_rounds)
    _check_arguments(optimizer, callbacks, resume, opt_state)
    model, variables, frozen = split_model(
        loss_fn, params, model_state, trainable, has_aux, batch_weight
    )
    mesh = sharding.resolve_mesh(mesh, (variables.weights, frozen))
    signals = SignalHandler(handles_sigterm=checkpoint_dir is not None)
    with sharding.use_mesh(mesh), contextlib.ExitStack() as stack:
        variables, frozen = sharding.put_on_mesh(mesh, (variables, frozen))
        live_source = resume._continuation.source if resume else None
        source_options = batch_size, accumulation_steps, shuffle, seed, live_source
        task = open_task(model, variables, frozen, mesh, data, *source_options)
        task.source.step_limit = steps
        _check_tolerances(tol, grad_tol, task, schedule)
        checkpointer = None
        if checkpoint_dir is not None:
            from gsgd_optax.training.checkpoints.checkpointer import Checkpointer

            checkpointer = Checkpointer(
                checkpoint_dir, schedule, task, optimizer, allow_changes, signals
            )
            stack.enter_context(checkpointer.open_directory())
        run = start.start_run(task, schedule, variables, optimizer, opt_state, resume, checkpointer)
        if run.position.step == 0 and accumulation_steps > 1:
            probes.check_mean_of_parts(task, run.train_state.variables)

        is_in_place = sharding.count_bytes(run.train_state) > IN_PLACE_BYTES
        if is_in_place:
            inputs = variables, opt_state, resume and resume._continuation.run.train_state
            protected = sharding.find_buffer_addresses(frozen if donate else (inputs, frozen))
            leaves, structure = trees.flatten(run.train_state)
            # An input that the caller does not hold is then freed as soon as it is copied.
            del inputs, params, model_state, opt_state, resume, variables, run.train_state
            sharding.separate_buffers(leaves, protected)
            run.train_state = structure.unflatten(leaves)
            del leaves

        step_tol, epoch_tol = (tol, None) if task.source.epoch_length == 1 else (None, tol)
        logs_grad_norm = bool(callbacks) or not schedule.has_epoch_rows
        step = TrainStep(task.objective, optimizer, is_in_place, logs_grad_norm, step_tol, grad_tol)
        reserved_names = {"loss", "learning_rate", *task.objective.output_type.metrics}
        reserved_names |= {"grad_norm", "step"} if logs_grad_norm else set()
        evaluator = Evaluator(evaluation, schedule.evaluation, task, reserved_names, is_in_place)
        report_end = functools.partial(built_in.report_end, schedule, evaluator)
        all_callbacks: list[Callback] = [
            functools.partial(built_in.log_row, schedule),
            evaluator,
            functools.partial(built_in.stop_on_tol, tol if schedule.has_epoch_rows else None),
            report_end,
            functools.partial(built_in.call_user_callbacks, callbacks, mesh, run.position.step),
            report_end,  # For a run that a user's callback has stopped.
            *([checkpointer] if checkpointer else []),
            stack.enter_context(built_in.show_progress(progress, schedule, run.position)),
        ]
        stops_at_rows = callbacks or epoch_tol is not None
        intervals = (
            schedule.evaluation,
            schedule.checkpoint,
            schedule.log if stops_at_rows else None,
        )
        rule = DivergenceRule(run, mesh)
        loop = TrainingLoop(run, task, step, schedule, intervals, rule, signals)
        try:
            with signals:
                return _train(loop, all_callbacks, run, task, schedule, checkpointer)
        finally:
            if signals.is_terminating:
                signal.raise_signal(signal.SIGTERM)


def _train(
    loop: TrainingLoop,
    callbacks: list[Callback],
    run: RunState,
    task: Task,
    schedule: Schedule,
    checkpointer: Callback | None,
) -> FitResult:
    """Run the loop. After an exception, attach the run to it, and save the run if it is finite."""
    try:
        event = loop.run_until_stopped(callbacks)
        return make_result(task, run, event.final_run or run, str(event.stop_reason))
    except BaseException as error:
        outcome = loop.recover_run(error)
        if outcome is None:
            vars(error)["result"] = None
            error.add_note("The device failed during an in-place step, so .result is None.")
            raise
        stop_reason, is_finite = outcome
        final_run = run.copy()
        if not schedule.has_epoch_rows:
            final_run.history.close_row()
        vars(error)["result"] = make_result(task, run, final_run, stop_reason)
        if stop_reason != "interrupted":
            error.add_note(
                f"This exception's .result holds the run after step {run.position.step}."
            )
        if checkpointer and is_finite:
            try:
                checkpointer(Event(run, False, stop_reason))
            except Exception as save_error:
                error.add_note(f"The final checkpoint was not saved: {save_error!r}")
        raise


def _check_arguments(optimizer: Any, callbacks: Any, resume: Any, opt_state: Any) -> None:
    as_optimizer(optimizer)
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions (step, metrics), got {callbacks!r}")
    if not isinstance(resume, FitResult | None):
        raise TypeError(f"resume must be what fit returned, got {type(resume).__name__}")
    if resume is not None and opt_state is not None:
        raise ValueError("resume has its own optimizer state: pass either resume or opt_state.")


def _check_tolerances(tol: Any, grad_tol: Any, task: Task, schedule: Schedule) -> None:
    tolerances = {"tol": tol, "grad_tol": grad_tol}
    check_nonnegative.constant(**{name: x for name, x in tolerances.items() if x is not None})
    if task.source.epoch_length == 1:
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
