"""Reading the `epoch_<n>` directories of checkpoint format 1. They are never modified."""

import json
import re
from pathlib import Path
from typing import Any

from gsgd_optax.extras import needs_extra
from gsgd_optax.training import run_state
from gsgd_optax.training.checkpoints import migration
from gsgd_optax.training.checkpoints.store import CorruptCheckpointError, ocp, read_arrays
from gsgd_optax.training.data.chunk import Position
from gsgd_optax.training.history import History, MetricAverager
from gsgd_optax.training.task import Task
from gsgd_optax.training.train_step import TrainState

with needs_extra("checkpoint"):
    import tensorstore

_RENAMED_ARRAYS = {"held_loss": "multi_steps_loss"}


def list_epochs(directory: Path) -> list[int]:
    """Return the epochs whose directories Orbax wrote, latest first."""
    paths = (
        path for path in directory.glob("epoch_*") if re.fullmatch(r"epoch_[1-9]\d*", path.name)
    )
    markers = ("_CHECKPOINT_METADATA", "manifest.ocdbt")
    written = (path for path in paths if any((path / name).exists() for name in markers))
    return sorted((int(path.name.removeprefix("epoch_")) for path in written), reverse=True)


def read_metadata(directory: Path, epoch: int) -> dict[str, Any] | None:
    """Return None if the directory is an Orbax checkpoint that `fit` did not write."""
    path = directory / f"epoch_{epoch}"
    try:
        metadata = json.loads((path / "_CHECKPOINT_METADATA").read_bytes()).get("custom_metadata")
    except (FileNotFoundError, ValueError) as error:
        raise CorruptCheckpointError(f"{path}: {error}") from error
    return metadata if metadata and metadata.get("gsgd_optax_format") == 1 else None


IGNORED_SETTINGS = ("opt_state", "fixed", *_RENAMED_ARRAYS, *_RENAMED_ARRAYS.values())


def restore_run(
    directory: Path,
    epoch: int,
    metadata: dict[str, Any],
    state_type: TrainState,
    optimizer: Any,
    task: Task,
) -> run_state.RunState:
    """`state_type` has the shapes and shardings of the state to return."""
    path = directory / f"epoch_{epoch}"
    names = [_RENAMED_ARRAYS.get(name, name) for name in metadata["arrays"]]

    def read_stored_arrays(targets: dict[str, Any]) -> dict[str, Any]:
        try:
            # Orbax would find a damaged index in each of its reads, and leave the others pending.
            files = {"driver": "file", "path": f"{path}/"}
            tensorstore.KvStore.open({"driver": "ocdbt", "base": files}).result().list().result()
            return read_arrays(
                lambda args: ocp.PyTreeCheckpointer().restore(path, args=args),
                names,
                {name: x for name, x in targets.items() if name in names},
            )
        except (OSError, ValueError, KeyError) as error:
            raise CorruptCheckpointError(f"{path}: {error}") from error

    state = migration.read_train_state(
        read_stored_arrays, metadata["run"], state_type, optimizer, task.mesh
    )
    position = Position(epoch * (task.source.epoch_length or 0), epoch)
    averager = MetricAverager(last_loss=metadata["history"]["loss"][-1])
    return run_state.RunState(
        state, position, History(metadata["history"]), averager, position.step
    )
