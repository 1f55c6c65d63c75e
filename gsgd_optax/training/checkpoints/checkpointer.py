"""The callback that saves a run in `checkpoint_dir`, and restoring a run from there."""

import concurrent.futures
import contextlib
import os
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.training import optimizer_state, run_state, sharding
from gsgd_optax.training.array_names import describe_arrays, name_arrays, name_state_arrays
from gsgd_optax.training.checkpoints import earlier_formats, iterator_state, reading
from gsgd_optax.training.checkpoints.history_log import HistoryLog
from gsgd_optax.training.checkpoints.identity import RunIdentity
from gsgd_optax.training.checkpoints.storage import StepStore
from gsgd_optax.training.data.checksum import compute_checksum
from gsgd_optax.training.data.chunk import BatchSource, Position
from gsgd_optax.training.loop import Event
from gsgd_optax.training.objective import Objective
from gsgd_optax.training.run_state import BestEvaluation, RunState
from gsgd_optax.training.schedule import Schedule
from gsgd_optax.training.signals import SignalHandler
from gsgd_optax.training.train_step import TrainState


class Checkpointer:
    """Restores the latest intact checkpoint, and saves new ones in the background."""

    def __init__(
        self,
        checkpoint_dir: str | os.PathLike[str],
        schedule: Schedule,
        objective: Objective,
        source: BatchSource,
        optimizer: Any,
        allow_changes: Collection[str],
        signals: SignalHandler,
    ) -> None:
        self._schedule, self._source, self._signals = schedule, source, signals
        self._optimizer, self._allow_changes = optimizer, allow_changes
        self._store = store = StepStore(checkpoint_dir)
        self._identity = RunIdentity(store.directory, objective, source, optimizer, allow_changes)
        self._log = HistoryLog(self._store)
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "checkpoint_writer")
        self._pending_save: concurrent.futures.Future[None] | None = None
        self._saved_step, self._is_owner = 0, False
        iterator_state.encode_state(source.get_iterator_state(Position()))  # It may raise.

    @contextlib.contextmanager
    def open_directory(self) -> Iterator[None]:
        with self._store.open_for_writing(), self._writer:
            yield

    def has_checkpoints(self) -> bool:
        return bool(self._store.list_steps() or earlier_formats.list_format_1_paths(self._store))

    def restore_run(self, state_type: TrainState) -> tuple[RunState, bool] | None:
        """Return the latest intact run, and whether its position applies to this call's data."""
        if not self.has_checkpoints():
            return None
        return reading.read_latest_checkpoint(self._store, lambda x: self._read_run(x, state_type))

    def __call__(self, event: Event) -> None:
        if not self._is_owner:
            if event.stop_reason in ("error", "interrupted"):
                return
            self._start_run(event)
        with self._signals.defer_interrupt():
            if event.stop_reason or event.is_due(self._schedule.checkpoint):
                self.save_run(event.run, event.final_run or event.run)
            if event.stop_reason or (self._pending_save and self._pending_save.done()):
                self.wait_until_saved()

    def save_run(self, run: RunState, final_run: RunState) -> None:
        """Wait for the previous save, copy the run, and start writing it."""
        step, state = run.position.step, run.train_state
        if step <= self._saved_step:
            return
        self.wait_until_saved()
        self._saved_step = step
        arrays = name_state_arrays(state) | self._identity.stored_batch
        arrays |= name_arrays({"best": run.best and run.best.variables})
        if state.get_traits().has_eval_point:
            arrays |= name_arrays({"eval_params": state.get_eval_variables().weights})
        metadata = {
            "gsgd_optax_format": reading.FORMAT_VERSION,
            "settings": run_state.describe_settings(self._source, state),
            "arrays": list(arrays),
            "position": run.position,
            "iterator_state": iterator_state.encode_state(run.iterator_state),
            "metric_totals": {name: x.tolist() for name, x in run.history.totals.items()},
            "last_loss": run.last_loss,
            "exhausted_length": run.exhausted_length,
            "evaluated_step": run.evaluated_step,
            "best": run.best and run.best[:-1],
            "is_best": bool(final_run.best and final_run.best.step == step),
        }
        rows = {n: x.copy() for n, x in run.history.get_columns(self._log.row_count).items()}
        leaves = [jax.random.key_data(x) if trees.is_key(x) else x for x in arrays.values()]
        is_distributed = jax.process_count() > 1
        # The next step may overwrite the buffers, and on CPU `device_get` does not copy them.
        if is_distributed or jax.default_backend() == "cpu":
            leaves = jax.block_until_ready(sharding.copy_arrays(leaves))
        loss = self._identity.start_loss(state.variables)  # Only the writer waits for it.
        if is_distributed:  # Orbax synchronizes the processes from the calling thread.
            self._store.start_save(step, leaves)
        leaves = [] if is_distributed else jax.device_get(leaves)

        def write_checkpoint() -> None:
            if not is_distributed:
                self._store.start_save(step, leaves)
            metadata["fingerprints"] = self._identity.fingerprints | {"loss": float(loss)}
            metadata["history"] = self._log.write_rows({n: x.tolist() for n, x in rows.items()})
            metadata["checksums"] = [compute_checksum(x, None) for x in leaves]
            self._store.finish_save(step, metadata)

        self._pending_save = self._writer.submit(write_checkpoint)

    def wait_until_saved(self) -> None:
        """Raise the error of a failed save, once."""
        pending, self._pending_save = self._pending_save, None
        if pending is not None and (error := pending.exception()):
            error.add_note(f"Saving a checkpoint in {self._store.directory} failed.")
            raise error

    def _start_run(self, event: Event) -> None:
        if event.run.position.step == self._saved_step:  # It is the restored run.
            self._identity.report_changes(is_complete=event.stop_reason not in (None, "sigterm"))
        # This compiles the loss now, and not in the short time that is left after SIGTERM.
        self._identity.start_loss(event.run.train_state.variables)
        self._store.take_ownership([x for x in self._store.list_steps() if x > self._saved_step])
        self._is_owner = True

    def _read_run(
        self, checkpoint: reading.Checkpoint, state_type: TrainState
    ) -> tuple[RunState, bool]:
        metadata = checkpoint.metadata
        state = self._read_train_state(checkpoint, state_type)
        changes = self._identity.check_checkpoint(checkpoint, state.variables)
        history = self._log.read_history(metadata["history"])
        history.totals = {name: np.array(x) for name, x in metadata["metric_totals"].items()}
        run = RunState(state, Position(*metadata["position"]), history)
        run.last_loss, run.evaluated_step = metadata["last_loss"], metadata["evaluated_step"]
        run.exhausted_length = metadata["exhausted_length"]
        run.iterator_state = iterator_state.decode_state(metadata["iterator_state"])
        if metadata["best"]:
            targets = name_arrays({"best": state_type.variables})
            variables = checkpoint.read_tree(targets, state_type.variables)
            run.best = BestEvaluation._make([*metadata["best"], variables])
        self._saved_step = run.position.step
        # A stored state restores an iterator's seed too.
        restores_data = run.iterator_state is not None and "data" not in self._allow_changes
        return run, "data" not in changes or restores_data

    def _read_train_state(
        self, checkpoint: reading.Checkpoint, state_type: TrainState
    ) -> TrainState:
        stored = checkpoint.metadata["settings"]
        passed = run_state.describe_settings(self._source, state_type)
        # `import_state` checks the optimizer's state of an earlier format.
        ignored = () if checkpoint.is_current else ("opt_state", "multi_steps", "eval_model_state")
        run_state.check_same_settings(
            {name: x for name, x in stored.items() if not name.startswith(ignored)},
            {name: x for name, x in passed.items() if not name.startswith(ignored)},
            f"Checkpoint mismatch in {self._store.directory}",
            "choose another checkpoint_dir",
        )
        if checkpoint.is_current:
            return checkpoint.read_tree(name_state_arrays(state_type), state_type)
        return self._migrate_train_state(checkpoint, state_type._replace(eval_mutable=None))

    def _migrate_train_state(
        self, checkpoint: reading.Checkpoint, state_type: TrainState
    ) -> TrainState:
        """Read format 1 or 2, and convert the optimizer's state unless its layout is the same."""
        expected = describe_arrays(name_arrays({"opt_state": state_type.opt_state}))
        has_same_layout = describe_arrays(checkpoint.list_types("opt_state")) == expected
        read_type = state_type if has_same_layout else state_type._replace(opt_state=None)
        state = checkpoint.read_tree(name_state_arrays(read_type), read_type)
        if not has_same_layout:
            imported = checkpoint.import_optimizer_state(self._optimizer, state.variables.weights)
            arguments = imported, state_type.opt_state, self._source.mesh, "The stored state"
            state = state._replace(opt_state=optimizer_state.adopt_state(*arguments))
        return state.reset_eval_mutable()
