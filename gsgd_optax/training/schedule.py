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


class Schedule:
    """A run's intervals, from the arguments of `fit` with these names.

    Attributes:
        log: The history has a row at each of these, and at each `evaluation`.
    """

    def __init__(
        self,
        epochs: int | None,
        steps: int | None = None,
        log_every: int | None = None,
        eval_every: int | None = None,
        checkpoint_every: int | None = None,
        checkpoint_every_steps: int | None = None,
    ) -> None:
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
        saves_by_epoch = is_in_epochs and checkpoint_every_steps is None
        if checkpoint_every is not None and not saves_by_epoch:
            other = f"{checkpoint_every_steps=}" if checkpoint_every_steps else f"{steps=}"
            raise ValueError(
                f"{checkpoint_every=} counts epochs, which is ambiguous beside {other}: pass only "
                "checkpoint_every_steps."
            )

        self.length = Interval(int(epochs or steps or 0), is_in_epochs)
        self.log = Interval(int(log_every or DEFAULT_LOG_STEPS))
        if is_in_epochs and log_every is None and eval_every is None:
            self.log = EACH_EPOCH
        self.evaluation = EACH_EPOCH if is_in_epochs else None
        if eval_every is not None:
            self.evaluation = Interval(int(eval_every))
        self.checkpoint = Interval(int(checkpoint_every_steps or DEFAULT_CHECKPOINT_STEPS))
        if saves_by_epoch:
            self.checkpoint = Interval(int(checkpoint_every or 1), is_in_epochs=True)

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
