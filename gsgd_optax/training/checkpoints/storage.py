"""A directory of checksummed steps, on a disk, a mount or Google Cloud Storage.

Nothing here renames a directory, appends to a file or depends on `flock`.
"""

import contextlib
import json
import os
import re
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gsgd_optax.extras import needs_extra
from gsgd_optax.training import sharding

with needs_extra("checkpoint"):
    import fsspec
    import orbax.checkpoint as ocp

KEPT_STEP_COUNT = 2
SUBDIRECTORY = "fit_checkpoints"
_METADATA_FILE = "run.json"
_CHECKSUM_FILE = "checksums.json"
_READ_BYTES = 2**22


class CorruptCheckpointError(ValueError):
    """A checkpoint's files are missing or differ from those that were written."""


def resolve_directory(checkpoint_dir: str | os.PathLike[str]) -> str:
    """Return an absolute path or a `gs://` URL."""
    # pathlib collapses the two slashes of a URL into one. One letter is a Windows drive.
    url = re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]+):[/\\]+(.*)", os.fspath(checkpoint_dir))
    if url is not None and url[1] == "gs":
        return f"gs://{url[2].rstrip('/')}"
    if url is not None:
        raise ValueError(
            f"checkpoint_dir must be a path or a gs:// URL, got {checkpoint_dir}. Mount the "
            "bucket, and pass the mount point."
        )
    directory = Path(checkpoint_dir).expanduser().resolve()
    if directory.is_file():
        raise ValueError(f"checkpoint_dir must be a directory, but {checkpoint_dir} is a file")
    return directory.as_posix()


@contextlib.contextmanager
def raise_in_all_processes(error_type: type[Exception], message: str) -> Iterator[None]:
    """If the block raises in one process, raise in the others too. It is also a barrier."""
    try:
        yield
    except Exception:
        sharding.gather_from_processes([1])
        raise
    if sharding.gather_from_processes([0]).any():
        raise error_type(message)


class StepStore:
    """The directories `<step>/` in `path`. A step is ignored while `<step>.incomplete` exists."""

    def __init__(self, checkpoint_dir: str | os.PathLike[str]) -> None:
        self.directory = resolve_directory(checkpoint_dir)
        self.path = f"{self.directory}/{SUBDIRECTORY}"
        self._is_local = not self.path.startswith("gs://")
        self.is_primary = jax.process_index() == 0
        # Other clients write the same files, so a cached listing would be out of date.
        options = {"auto_mkdir": True} if self._is_local else {"use_listings_cache": False}
        self.files = fsspec.filesystem("file" if self._is_local else "gs", **options)
        self._owner = b""

    def list_names(self, path: str) -> set[str]:
        try:
            return {x.rstrip("/").rpartition("/")[2] for x in self.files.ls(path, detail=False)}
        except FileNotFoundError:
            return set()

    def list_steps(self) -> list[int]:
        """Return the complete steps, latest first."""
        names = self.list_names(self.path)
        steps = (
            x for x in names if re.fullmatch(r"[1-9]\d*", x) and f"{x}.incomplete" not in names
        )
        return sorted(map(int, steps), reverse=True)

    def write_file(self, name: str, content: bytes) -> None:
        with self.files.open(f"{self.path}/{name}", "wb") as file:
            file.write(content)
            if self._is_local:
                file.flush()
                os.fsync(file.fileno())

    def read_file(self, name: str) -> bytes:
        """A missing file is empty."""
        try:
            return self.files.cat_file(f"{self.path}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            return b""

    def read_metadata(self, step: int, verifies_arrays: bool = True) -> dict[str, Any]:
        """Verify the files of `step`, each in one process, and return its metadata."""
        item = f"{step}/state"
        try:
            checksums = json.loads(self.read_file(f"{item}/{_CHECKSUM_FILE}"))
            content = self.read_file(f"{item}/{_METADATA_FILE}")
            if zlib.crc32(content) != checksums.pop(_METADATA_FILE):
                raise ValueError(f"{_METADATA_FILE} does not match its checksum")
            if verifies_arrays:
                with raise_in_all_processes(ValueError, "another process found a damaged file"):
                    for name in list(checksums)[jax.process_index() :: jax.process_count()]:
                        if self._compute_checksum(f"{item}/{name}") != checksums[name]:
                            raise ValueError(f"{name} does not match its checksum")
        except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise CorruptCheckpointError(f"{self.path}/{step}: {error}") from error
        return json.loads(content)

    @contextlib.contextmanager
    def open_for_writing(self) -> Iterator[None]:
        """Lock the directory where that is possible, and check that a checkpoint can be saved."""
        token = sharding.gather_from_processes([secrets.randbits(31)])[0, 0]
        self._owner = str(token).encode()
        handlers = ocp.type_handlers
        handler = ocp.PyTreeCheckpointHandler(
            use_compression=False,
            type_handler_registry=handlers.create_type_handler_registry(
                (np.ndarray, handlers.NumpyHandler(deepcopy_host_arrays=False)),
                (jax.Array, handlers.ArrayHandler()),
            ),
        )
        self._orbax = ocp.AsyncCheckpointer(
            handler, temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath
        )
        with contextlib.ExitStack() as stack:
            stack.callback(self._orbax.close)
            with raise_in_all_processes(RuntimeError, f"Process 0 cannot lock {self.directory}."):
                if self.is_primary and self._is_local and os.name == "posix":
                    stack.enter_context(self._lock_directory())
            try:
                self._save_probe(f"probe-{token}")
            except Exception as error:
                raise OSError(
                    f"A checkpoint cannot be written to checkpoint_dir {self.directory}: "
                    f"{error!r}. Pass a bucket or a directory that every process can write to."
                ) from error
            yield

    def take_ownership(self, corrupt_steps: list[int]) -> None:
        """Make this the only run that may save, and remove what earlier ones left unfinished."""
        with raise_in_all_processes(RuntimeError, f"Process 0 cannot write to {self.directory}."):
            if self.is_primary:
                self.write_file("owner", self._owner)
                for name in self.list_names(self.path):
                    if name.endswith((".incomplete", ".orbax-checkpoint-tmp")):
                        self._delete_step(name.removesuffix(".incomplete"))
                for step in corrupt_steps:
                    self._move_corrupt_step(step)

    def start_save(self, step: int, arrays: list[Any]) -> None:
        """Start writing the arrays under their indices. The previous save must have finished."""
        self._check_ownership()
        if self.is_primary:
            self.write_file(f"{step}.incomplete", b"")
        self._write_arrays(step, arrays)

    def finish_save(self, step: int, metadata: dict[str, Any]) -> None:
        """Wait for the arrays, complete the step, and delete all but the latest steps."""
        self._orbax.wait_until_finished()
        self._check_ownership()
        if not self.is_primary:
            return
        item = f"{step}/state"
        self.write_file(f"{item}/{_METADATA_FILE}", json.dumps(metadata).encode())
        checksums = {x: self._compute_checksum(f"{item}/{x}") for x in self._list_files(item)}
        self.write_file(f"{item}/{_CHECKSUM_FILE}", json.dumps(checksums).encode())
        self.files.rm_file(f"{self.path}/{step}.incomplete")
        for old_step in self.list_steps()[KEPT_STEP_COUNT:]:
            self.write_file(f"{old_step}.incomplete", b"")
            self._delete_step(old_step)

    def _check_ownership(self) -> None:
        if self.read_file("owner") != self._owner:
            raise RuntimeError(
                f"checkpoint_dir {self.directory} was taken over by another run, so this one "
                "saves nothing more. Give each run its own directory."
            )

    def _write_arrays(self, step: int | str, arrays: list[Any]) -> None:
        # Orbax rejects empty arrays, and they hold no values.
        item = {str(index): x for index, x in enumerate(arrays) if x.size}
        with jax.set_mesh(None):
            self._orbax.save(f"{self.path}/{step}/state", args=ocp.args.PyTreeSave(item))

    def _save_probe(self, name: str) -> None:
        with raise_in_all_processes(OSError, "process 0 cannot write to it"):
            if self.is_primary:
                self.write_file(f"{name}.incomplete", b"")
        try:
            is_visible = self.files.exists(f"{self.path}/{name}.incomplete")
            if not sharding.gather_from_processes([is_visible]).all():
                raise OSError("it is not shared by all processes")
            self._write_arrays(name, [np.zeros(1)])
            self._orbax.wait_until_finished()
        finally:
            # After a failure Orbax may still be writing. `take_ownership` deletes what remains.
            with contextlib.suppress(OSError):
                if self.is_primary:
                    self._delete_step(name)

    @contextlib.contextmanager
    def _lock_directory(self) -> Iterator[None]:
        """The system releases `flock` if the process dies. Without it, `owner` is the guard."""
        import fcntl

        with self.files.open(f"{self.path}/lock", "wb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RuntimeError(
                    f"checkpoint_dir {self.directory} is in use by another run: wait for it to "
                    "end, or choose another directory."
                ) from None
            except OSError:
                pass
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_UN)  # A forked data worker would keep it.

    def _delete_step(self, step: int | str) -> None:
        for name in (step, f"{step}.incomplete"):
            with contextlib.suppress(FileNotFoundError):
                self.files.rm(f"{self.path}/{name}", recursive=True)

    def _move_corrupt_step(self, step: int) -> None:
        """Move its files to `<step>.corrupt`, so that it can be written again and is not lost."""
        source = f"{self.path}/{step}"
        self._delete_step(f"{step}.corrupt")
        self.files.makedirs(f"{source}.corrupt", exist_ok=True)
        for name in self._list_files(step):
            self.files.cp_file(f"{source}/{name}", f"{source}.corrupt/{name}")
            self.files.rm_file(f"{source}/{name}")
        self._delete_step(step)

    def _list_files(self, directory: int | str) -> list[str]:
        """Return relative paths, without the objects that stand for a bucket's directories."""
        paths = self.files.find(f"{self.path}/{directory}")
        names = (path.rpartition(f"{SUBDIRECTORY}/{directory}/")[2] for path in paths)
        return [name for name in names if name and not name.endswith("/")]

    def _compute_checksum(self, name: str) -> int:
        checksum = 0
        with self.files.open(f"{self.path}/{name}", "rb") as file:
            while block := file.read(_READ_BYTES):
                checksum = zlib.crc32(block, checksum)
        return checksum
