"""Conversion between a run and the checkpoints in `checkpoint_dir`."""

import concurrent.futures
import contextlib
import functools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from gsgd_optax.extras import needs_extra
from gsgd_optax.training import run_state, sharding
from gsgd_optax.training.checkpoints import format_1, migration
from gsgd_optax.training.checkpoints.history_log import HistoryLog, LogPrefix
from gsgd_optax.training.checkpoints.identity import RunIdentity
from gsgd_optax.training.checkpoints.store import (
    CorruptCheckpointError,
    StepStore,
    get_storable_array,
)
from gsgd_optax.training.data.batch_reader import IteratorState
from gsgd_optax.training.data.chunk import Position
from gsgd_optax.training.history import MetricAverager
from gsgd_optax.training.run_state import BestEvaluation, RunState
from gsgd_optax.training.train_step import TrainState

with needs_extra("checkpoint"):
    import filelock

FORMAT_VERSION = 3
SUBDIRECTORY = "fit_checkpoints"


def resolve_directory(checkpoint_dir: str | os.PathLike[str]) -> Path:
    # pathlib collapses the two slashes of a URL into one. One letter is a Windows drive.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]", os.fspath(checkpoint_dir)):
        raise ValueError(
            f"checkpoint_dir must be a local or mounted path, got {checkpoint_dir}: a remote "
            "directory cannot be locked. Mount the bucket, and pass the mount point."
        )
    directory = Path(checkpoint_dir).expanduser().resolve()
    if directory.is_file():
        raise ValueError(f"checkpoint_dir must be a directory, but {checkpoint_dir} is a file")
    return directory


class Checkpointer:
    """Restores the latest intact checkpoint, and saves new ones in the background.

    Attributes:
        has_same_data: False if the restored checkpoint's stream started with another batch.
    """

    def __init__(self, directory: Path, identity: RunIdentity, settings: dict[str, Any]) -> None:
        self._directory, self._identity, self._settings = directory, identity, settings
        self._store = StepStore(directory / SUBDIRECTORY)
        self._log = HistoryLog(self._store.directory, is_writer=jax.process_index() == 0)
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "checkpoint_writer")
        self._pending_save: concurrent.futures.Future[None] | None = None
        self._saved_step = 0
        self.has_same_data = True

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the directory for this run. The operating system releases it if the process dies."""
        self._store.directory.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            if jax.process_index() == 0:
                try:
                    stack.enter_context(
                        filelock.FileLock(self._store.directory / "lock", timeout=0)
                    )
                except filelock.Timeout:
                    raise RuntimeError(
                        f"checkpoint_dir {self._directory} is in use by another run: wait for it "
                        "to end, or choose another directory."
                    ) from None
            stack.callback(self._store.close)
            stack.callback(self._writer.shutdown)
            yield

    def has_checkpoints(self) -> bool:
        return bool(self._store.list_steps() or format_1.list_epochs(self._directory))

    def restore(self, state_type: TrainState) -> RunState | None:
        """Return the latest intact run, or None if there is no checkpoint."""
        errors: dict[str, CorruptCheckpointError] = {}
        steps, run = self._store.list_steps(), None
        candidates: list[tuple[Any, int]] = [(self._restore_step, step) for step in steps]
        candidates += [(self._restore_epoch, e) for e in format_1.list_epochs(self._directory)]
        for restore, number in candidates:
            try:
                run = restore(number, state_type)
            except CorruptCheckpointError as error:
                errors[str(error)] = error
            if run is not None:
                break
        if run is None and errors:
            raise CorruptCheckpointError(
                f"Every checkpoint in {self._directory} is corrupt: {'; '.join(errors)}. Restore "
                "the files from a backup, or choose another checkpoint_dir to start again."
            )
        for message in errors:
            logging.getLogger("gsgd_optax").warning("Skipped a corrupt checkpoint: %s", message)
        if jax.process_count() > 1:
            with jax.set_mesh(None):
                multihost_utils.sync_global_devices("gsgd_optax_restore")
        for step in steps:
            if step > self._saved_step:
                self._store.set_aside(step)
        return run

    def save(self, run: RunState) -> None:
        """Wait for the previous save, copy the run, and start writing it."""
        if run.position.step <= self._saved_step:
            return
        self.wait_until_saved()
        arrays = _name_run_arrays(run.train_state, run.best and run.best.variables)
        arrays = {name: get_storable_array(x) for name, x in arrays.items()}
        new_rows = run.history.get_columns(self._log.row_count)
        new_rows = {name: column.copy() for name, column in new_rows.items()}
        step, metadata = run.position.step, self._make_metadata(run)
        self._saved_step = step

        def start_save(arrays: dict[str, Any]) -> None:
            history = {"history": self._log.append_rows(new_rows)}
            self._store.save_step(step, arrays, metadata | history)

        def save_and_wait(arrays: dict[str, Any]) -> None:
            start_save(arrays)
            self._store.wait_until_saved()

        if jax.process_count() > 1:  # Orbax synchronizes the processes from the calling thread.
            with jax.set_mesh(None):
                start_save(sharding.copy_arrays(arrays))
            self._pending_save = self._writer.submit(self._store.wait_until_saved)
        else:
            self._pending_save = self._writer.submit(save_and_wait, _copy_to_host(arrays))

    def check_for_errors(self) -> None:
        if self._pending_save is not None and self._pending_save.done():
            self.wait_until_saved()

    def wait_until_saved(self) -> None:
        """Raise the error of a failed save, once."""
        pending, self._pending_save = self._pending_save, None
        if pending is not None:
            try:
                pending.result()
            except Exception as error:
                error.add_note(f"Saving a checkpoint in {self._directory} failed.")
                raise

    def _make_metadata(self, run: RunState) -> dict[str, Any]:
        return {
            "gsgd_optax_format": FORMAT_VERSION,
            "settings": self._settings,
            "fingerprints": self._identity.fingerprints,
            "position": run.position,
            "iterator_state": run.iterator_state,
            "metric_totals": {name: x.tolist() for name, x in run.averager.totals.items()},
            "last_loss": run.averager.last_loss,
            "evaluated_step": run.evaluated_step,
            "best": run.best and run.best[:-1],
        }

    def _check_settings(self, stored: dict[str, Any], ignored: tuple[str, ...]) -> None:
        old, new = (
            {name: x for name, x in settings.items() if not name.startswith(ignored)}
            for settings in (stored, self._settings)
        )
        title = f"Checkpoint mismatch in {self._directory}"
        run_state.check_same_settings(old, new, title, "choose another checkpoint_dir")

    def _restore_step(self, step: int, state_type: TrainState) -> RunState:
        metadata = self._store.read_metadata(step)
        if metadata["gsgd_optax_format"] > FORMAT_VERSION:
            raise ValueError(
                f"{self._directory} has checkpoint format {metadata['gsgd_optax_format']}, and "
                f"this release reads up to {FORMAT_VERSION}: upgrade gsgd-optax."
            )
        is_current = metadata["gsgd_optax_format"] == FORMAT_VERSION
        # `import_state` checks the optimizer's state of an earlier format.
        self._check_settings(metadata["settings"], () if is_current else ("opt_state",))
        self._identity.check_matches(metadata["fingerprints"], self._directory)
        self.has_same_data = metadata["fingerprints"]["data"] == self._identity.fingerprints["data"]
        history = self._log.read_history(LogPrefix(*metadata["history"]))

        read_arrays = functools.partial(self._store.restore_arrays, step, metadata["arrays"])
        optimizer, mesh = self._identity.optimizer, self._identity.task.mesh
        state = migration.read_train_state(
            read_arrays, metadata["settings"], state_type, optimizer, mesh
        )
        best_variables = None
        if metadata["best"]:
            arrays = read_arrays(run_state.name_arrays({"best": state_type.variables}))
            best_variables = jax.tree.unflatten(
                jax.tree.structure(state_type.variables), arrays.values()
            )
        totals = {name: np.array(x) for name, x in metadata["metric_totals"].items()}
        self._saved_step = step
        return RunState(
            state,
            Position(*metadata["position"]),
            history,
            MetricAverager(totals, metadata["last_loss"]),
            metadata["evaluated_step"],
            metadata["best"] and BestEvaluation._make([*metadata["best"], best_variables]),
            metadata["iterator_state"] and IteratorState(*metadata["iterator_state"]),
        )

    def _restore_epoch(self, epoch: int, state_type: TrainState) -> RunState | None:
        metadata = format_1.read_metadata(self._directory, epoch)
        if metadata is None:
            return None
        self._check_settings(metadata["run"], format_1.IGNORED_SETTINGS)
        optimizer, task = self._identity.optimizer, self._identity.task
        return format_1.restore_run(self._directory, epoch, metadata, state_type, optimizer, task)


def _name_run_arrays(state: TrainState, best_variables: Any) -> dict[str, Any]:
    return run_state.name_state_arrays(state) | run_state.name_arrays({"best": best_variables})


def _copy_to_host(arrays: dict[str, jax.Array]) -> dict[str, np.ndarray]:
    """On CPU `device_get` returns a view of a buffer that the next step may overwrite."""
    host_arrays = jax.device_get(arrays)
    return jax.tree.map(np.array, host_arrays) if jax.default_backend() == "cpu" else host_arrays
