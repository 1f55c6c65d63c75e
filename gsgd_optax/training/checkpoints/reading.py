"""Finding the latest intact checkpoint of any format, and reading its arrays by name."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gsgd_optax.core.trees import Tree, is_key
from gsgd_optax.extras import needs_extra
from gsgd_optax.precision.master_weights import master_weights
from gsgd_optax.state_import import import_state
from gsgd_optax.training.array_names import nest_arrays, parse_path, parse_type
from gsgd_optax.training.checkpoints import earlier_formats
from gsgd_optax.training.checkpoints.storage import CorruptCheckpointError, StepStore
from gsgd_optax.training.data.checksum import compute_checksum

with needs_extra("checkpoint"):
    import orbax.checkpoint as ocp
    import tensorstore

FORMAT_VERSION = 3

logger = logging.getLogger("gsgd_optax")


class Checkpoint(NamedTuple):
    """An Orbax directory of arrays that are named by their index in `metadata["arrays"]`."""

    path: str
    metadata: dict[str, Any]
    is_verified: bool = False  # Whether all files match their checksums.

    @property
    def is_current(self) -> bool:
        return self.metadata["gsgd_optax_format"] == FORMAT_VERSION

    def read_arrays(self, targets: dict[str, Any]) -> dict[str, Any]:
        """Each target is a `jax.ShapeDtypeStruct`. Without a sharding, it is read into the host."""
        indices = {name: index for index, name in enumerate(self.metadata["arrays"])}
        restore_args = {
            str(indices[name]): ocp.ArrayRestoreArgs(sharding=x.sharding)
            if x.sharding
            else ocp.RestoreArgs(restore_type=np.ndarray)
            for name, x in targets.items()
            if x.size
        }
        args = ocp.args.PyTreeRestore(
            dict.fromkeys(restore_args, 0), restore_args, partial_restore=True
        )
        with contextlib.nullcontext() if self.is_verified else self._detect_corruption():
            path = ocp.utils.epath.Path(self.path)
            loaded = ocp.PyTreeCheckpointHandler().restore(path, args=args) if restore_args else {}
        checksums = [] if self.is_verified else self.metadata.get("checksums", [])

        def convert_array(name: str, x: Any) -> Any:
            if not x.size:
                return jax.device_put(np.zeros(x.shape, x.dtype), x.sharding)
            array = loaded[str(indices[name])]
            is_checked = checksums and getattr(array, "is_fully_addressable", True)
            if is_checked and compute_checksum(array, None) != checksums[indices[name]]:
                raise CorruptCheckpointError(f"{self.path}: {name} does not match its checksum")
            is_wrapped = is_key(x) and x.sharding
            return jax.random.wrap_key_data(array, dtype=x.dtype) if is_wrapped else array

        return {name: convert_array(name, x) for name, x in targets.items()}

    def read_tree(self, targets: dict[str, Any], like: Tree) -> Tree:
        """Return the arrays of `targets` as the leaves of a tree with the structure of `like`."""
        return jax.tree.unflatten(jax.tree.structure(like), self.read_arrays(targets).values())

    def list_types(self, prefix: str) -> dict[str, jax.ShapeDtypeStruct]:
        """Return the types of the state's arrays whose names start with `prefix`."""
        settings = self.metadata["settings"].items()
        return {name: parse_type(x) for name, x in settings if name.startswith(prefix)}

    def import_optimizer_state(self, optimizer: Any, weights: Tree) -> Any:
        """Return the optimizer state of an earlier format in the current layout."""
        arrays = self.read_arrays(self.list_types("opt_state"))
        source = nest_arrays({tuple(map(str, parse_path(name))): x for name, x in arrays.items()})
        return import_state(master_weights(optimizer), weights, source)

    @contextlib.contextmanager
    def _detect_corruption(self) -> Iterator[None]:
        path = f"{self.path}/"
        files = path if path.startswith("gs://") else {"driver": "file", "path": path}
        try:
            # Orbax would find a damaged index in each of its reads, and leave the others pending.
            tensorstore.KvStore.open({"driver": "ocdbt", "base": files}).result().list().result()
            yield
        except (RuntimeError, MemoryError):  # These come from the devices, not from the files.
            raise
        except Exception as error:  # Orbax wraps the errors of its reads in this type.
            raise CorruptCheckpointError(f"{self.path}: {error}") from error


def read_latest_checkpoint(
    store: StepStore, read: Callable[[Checkpoint], Any], verifies_arrays: bool = True
) -> Any:
    """Return `read` of the latest checkpoint that is not corrupt."""

    def open_step(step: int) -> Checkpoint:
        metadata = store.read_metadata(step, verifies_arrays)
        version = metadata["gsgd_optax_format"]
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{store.directory} has checkpoint format {version}, and this release reads up to "
                f"{FORMAT_VERSION}: upgrade gsgd-optax."
            )
        if version == 2:
            metadata = earlier_formats.convert_format_2(store, metadata)
        return Checkpoint(f"{store.path}/{step}/state", metadata, verifies_arrays)

    def open_epoch(path: str) -> Checkpoint:
        return Checkpoint(path, earlier_formats.read_format_1(store, path))

    candidates = [functools.partial(open_step, x) for x in store.list_steps()]
    candidates += [
        functools.partial(open_epoch, x) for x in earlier_formats.list_format_1_paths(store)
    ]
    if not candidates:
        raise FileNotFoundError(
            f"{store.directory} has no checkpoint: pass the checkpoint_dir of a call of fit."
        )
    errors: dict[str, None] = {}
    for open_checkpoint in candidates:
        try:
            result = read(open_checkpoint())
        except CorruptCheckpointError as error:
            errors[str(error)] = None
            continue
        for message in errors:
            logger.warning("Skipped a corrupt checkpoint: %s", message)
        return result
    raise CorruptCheckpointError(
        f"Every checkpoint in {store.directory} is corrupt: {'; '.join(errors)}. Restore the files "
        "from a backup, or choose another checkpoint_dir to start again."
    )


def read_without_lock(directory: str | os.PathLike[str], read: Callable[[Checkpoint], Any]) -> Any:
    """Like `read_latest_checkpoint`, beside a running job. It verifies only what `read` reads."""
    store = StepStore(directory)
    while True:
        steps = store.list_steps()
        try:
            return read_latest_checkpoint(store, read, verifies_arrays=False)
        except CorruptCheckpointError:
            if store.list_steps() == steps:  # Otherwise the job has replaced the steps.
                raise
