"""The callbacks for the history, the tolerance, the user's functions and the progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Mesh
from tqdm import tqdm

from gsgd_optax.training import sharding
from gsgd_optax.training.data.chunk import Position
from gsgd_optax.training.evaluation import Evaluator
from gsgd_optax.training.loop import Callback, Event
from gsgd_optax.training.schedule import Schedule
from gsgd_optax.training.train_step import has_converged


def log_row(schedule: Schedule, event: Event) -> None:
    if event.is_due(schedule.log) or event.is_due(schedule.evaluation):
        event.run.history.close_row()
        event.metrics |= event.run.history.last_means


def stop_on_tol(tol: float | None, event: Event) -> None:
    """Compare the losses of the last two epochs."""
    history = event.run.history
    if tol is None or history.row_count < 2 or event.run.position.epoch_step > 0:
        return
    previous_loss, loss = history.get_columns(history.row_count - 2)["loss"].tolist()
    if event.stop_reason != "grad_tol" and has_converged(previous_loss, loss, tol):
        event.stop_reason = "tol"


def report_end(schedule: Schedule, evaluator: Evaluator, event: Event) -> None:
    """Log and evaluate the last steps in a copy of the run, so that resuming is unaffected."""
    if event.stop_reason is None or event.final_run is not None or schedule.has_epoch_rows:
        return
    run = event.final_run = event.run.copy()
    if run.history.totals:
        run.history.close_row()
        event.metrics |= run.history.last_means
    if event.stop_reason != "sigterm" and run.evaluated_step != run.position.step:
        event.metrics |= evaluator.evaluate(run)


def call_user_callbacks(
    functions: Sequence[Callable[..., Any]], mesh: Mesh | None, start_step: int, event: Event
) -> None:
    """Stop the run if any of `functions`, in any process, returns a truthy value."""
    step = event.run.position.step
    if functions and event.metrics and step > start_step:
        values = {name: x.copy() if x.ndim else float(x) for name, x in event.metrics.items()}
        answers = [bool(function(step, dict(values))) for function in functions]
        if sharding.compute_max_over_processes(mesh, [any(answers)])[0]:
            event.stop_reason = event.stop_reason or "callback"


def make_progress_bar(progress: bool | None, total: int, initial: int, unit: str) -> Any:
    if progress is None:
        is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        progress = is_interactive and jax.process_index() == 0
    return tqdm(total=total, initial=initial, unit=unit, disable=not progress)


@contextlib.contextmanager
def show_progress(progress: bool | None, schedule: Schedule, start: Position) -> Iterator[Callback]:
    length = schedule.length

    def update_bar(event: Event) -> None:
        if event.has_advanced and not bar.disable:
            bar.set_postfix(loss=event.run.last_loss, refresh=False)
            bar.update(length.get_progress(event.run.position) - bar.n)

    with make_progress_bar(
        progress, length.count, length.get_progress(start), schedule.unit
    ) as bar:
        yield update_bar
