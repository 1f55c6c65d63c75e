"""The length of a run, and the steps at which it logs, evaluates and saves."""

import dataclasses

from gsgd_optax.core.validation import check_count
from gsgd_optax.training.data.chunk import Position

DEFAULT_LOG_STEPS = 100
DEFAULT_CHECKPOINT_STEPS = 1000


@dataclasses.dataclass(frozen=True)
class Interval:
    """A number of steps or of epochs."""

    count: int
    is_in_epochs: bool = False

    def get_progress(self, position: Position) -> int:
        return position.epoch if self.is_in_epochs else position.step

    def is_due(self, position: Position) -> bool:
        is_on_boundary = not self.is_in_epochs or position.epoch_step == 0
        return is_on_boundary and self.get_progress(position) % self.count == 0

    def count_steps_until_due(self, position: Position, epoch_length: int | None) -> int | None:
        """Return None if the answer depends on an unknown epoch length."""
        remaining = self.count - self.get_progress(position) % self.count
        if not self.is_in_epochs:
            return remaining
        return None if epoch_length is None else remaining * epoch_length - position.epoch_step


EACH_EPOCH = Interval(1, is_in_epochs=True)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A run's intervals. The history has a row at each `log` and at each `evaluation`."""

    length: Interval
    log: Interval
    evaluation: Interval | None
    checkpoint: Interval | None

    @property
    def has_epoch_rows(self) -> bool:
        return self.log.is_in_epochs

    @property
    def unit(self) -> str:
        return "epoch" if self.length.is_in_epochs else "step"

    def is_finished(self, position: Position) -> bool:
        return self.length.get_progress(position) >= self.length.count

    def check_not_past_end(self, position: Position) -> None:
        completed, name = self.length.get_progress(position), f"{self.unit}s"
        if completed > self.length.count:
            raise ValueError(
                f"{name} is {self.length.count}, but the run has finished {completed}: {name} "
                "counts from the start of the run, so pass a larger number."
            )


def make_schedule(
    *,
    epochs: int | None,
    steps: int | None,
    log_every: int | None,
    eval_every: int | None,
    checkpoint_every: int | None,
    checkpoint_every_steps: int | None,
    has_eval_fn: bool,
    has_checkpoint_dir: bool,
) -> Schedule:
    if (epochs is None) == (steps is None):
        raise ValueError(f"Pass exactly one of epochs and steps, got {epochs=} and {steps=}.")
    is_in_epochs = steps is None
    check_count(0, **({"epochs": epochs} if is_in_epochs else {"steps": steps}))
    intervals = {
        "log_every": log_every,
        "eval_every": eval_every,
        "checkpoint_every": checkpoint_every,
        "checkpoint_every_steps": checkpoint_every_steps,
    }
    check_count(**{name: value for name, value in intervals.items() if value is not None})
    if checkpoint_every is not None and (checkpoint_every_steps is not None or not is_in_epochs):
        other = f"{steps=}" if checkpoint_every_steps is None else f"{checkpoint_every_steps=}"
        raise ValueError(
            f"{checkpoint_every=} counts epochs, which is ambiguous beside {other}: pass only "
            "checkpoint_every_steps."
        )
    if eval_every is not None and not has_eval_fn:
        raise ValueError(f"{eval_every=} has no effect without eval_fn: pass both or neither.")
    if checkpoint_every_steps is not None and not has_checkpoint_dir:
        raise ValueError(f"{checkpoint_every_steps=} needs checkpoint_dir: pass both or neither.")

    def choose_interval(step_count: int | None, default: Interval | None) -> Interval | None:
        return default if step_count is None else Interval(int(step_count))

    log = Interval(int(log_every or DEFAULT_LOG_STEPS))
    if is_in_epochs and log_every is None and eval_every is None:
        log = EACH_EPOCH
    evaluation = choose_interval(eval_every, EACH_EPOCH if is_in_epochs else None)
    checkpoint = choose_interval(
        checkpoint_every_steps,
        Interval(int(checkpoint_every or 1), True)
        if is_in_epochs
        else Interval(DEFAULT_CHECKPOINT_STEPS),
    )
    return Schedule(
        Interval(int(epochs or steps or 0), is_in_epochs),
        log,
        evaluation if has_eval_fn else None,
        checkpoint if has_checkpoint_dir else None,
    )
