"""Reading the `epoch_<n>` directories of checkpoint format 1. They are never modified."""

import ast
import json
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gsgd_optax.core import trees
from gsgd_optax.extras import needs_extra
from gsgd_optax.precision.master_weights import master_weights
from gsgd_optax.state_import import import_state
from gsgd_optax.training import optimizer_state, run_state, sharding
from gsgd_optax.training.checkpoints.store import CorruptCheckpointError, ocp, read_arrays
from gsgd_optax.training.data.chunk import Position
from gsgd_optax.training.history import History, MetricAverager
from gsgd_optax.training.task import Task
from gsgd_optax.training.train_step import TrainState

with needs_extra("checkpoint"):
    import tensorstore

_KEY_PATTERN = re.compile(r"""\.(\w+)|\[('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]|\[([^\]]*)\]""")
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


def check_settings(
    metadata: dict[str, Any], settings: dict[str, Any], title: str, fix: str
) -> None:
    """The optimizer's state may have another layout now, so `import_state` checks that."""

    def select_settings(entries: dict[str, Any]) -> dict[str, Any]:
        skipped = ("opt_state", "fixed", *_RENAMED_ARRAYS, *_RENAMED_ARRAYS.values())
        return {name: x for name, x in entries.items() if not name.startswith(skipped)}

    run_state.check_same_settings(
        select_settings(metadata["run"]), select_settings(settings), title, fix
    )


def restore_run(
    directory: Path,
    epoch: int,
    metadata: dict[str, Any],
    state_type: TrainState,
    optimizer: Any,
    task: Task,
) -> run_state.RunState:
    """`state_type` has the shapes and shardings of the state to return."""
    path, targets = directory / f"epoch_{epoch}", run_state.name_state_arrays(state_type)
    names = [_RENAMED_ARRAYS.get(name, name) for name in metadata["arrays"]]
    stored_types = {n: x for n, x in metadata["run"].items() if n.startswith("opt_state")}
    opt_targets = run_state.name_arrays({"opt_state": state_type.opt_state})
    needs_import = stored_types != run_state.describe_arrays(opt_targets)
    if needs_import:
        targets = {name: x for name, x in targets.items() if name not in opt_targets}
        targets |= {name: _make_host_target(text) for name, text in stored_types.items()}
    try:
        # Orbax would find a damaged index in each of its reads, and leave the others pending.
        files = {"driver": "file", "path": f"{path}/"}
        tensorstore.KvStore.open({"driver": "ocdbt", "base": files}).result().list().result()
        arrays = read_arrays(
            lambda args: ocp.PyTreeCheckpointer().restore(path, args=args),
            names,
            {name: x for name, x in targets.items() if name in names},
        )
    except (OSError, ValueError, KeyError) as error:
        raise CorruptCheckpointError(f"{path}: {error}") from error

    leaves = [arrays.get(name, x) for name, x in run_state.name_state_arrays(state_type).items()]
    state = jax.tree.unflatten(jax.tree.structure(state_type), leaves)
    if needs_import:
        source = _nest_arrays({name: arrays[name] for name in stored_types})
        imported = import_state(master_weights(optimizer), state.variables.weights, source)
        opt_state = optimizer_state.adopt_state(imported, state_type.opt_state, str(path))
        state = state._replace(
            opt_state=sharding.place_like(task.mesh, opt_state, state_type.opt_state)
        )
    position = Position(epoch * (task.source.epoch_length or 0), epoch)
    averager = MetricAverager(last_loss=metadata["history"]["loss"][-1])
    return run_state.RunState(
        state, position, History(metadata["history"]), averager, position.step
    )


def _make_host_target(description: str) -> np.ndarray:
    """Return a placeholder array for a description such as `float32[40, 3]`."""
    dtype, shape = description.removesuffix("]").split("[")
    dtype = "uint32" if dtype.startswith("key") else dtype
    return np.broadcast_to(np.zeros((), jax.numpy.dtype(dtype)), ast.literal_eval(f"[{shape}]"))


def _nest_arrays(arrays: dict[str, np.ndarray]) -> trees.Tree:
    """Convert names such as `opt_state[0].kept['mu']` into nested dicts with string keys."""
    root: dict[str, Any] = {}
    for name, array in arrays.items():
        matches = _KEY_PATTERN.findall(name.removeprefix("opt_state"))
        keys = [field or index or ast.literal_eval(quoted) for field, quoted, index in matches]
        *parents, last = ["opt_state", *keys]
        node = root
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = array
    return root.get("opt_state", {})
