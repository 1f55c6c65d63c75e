"""The history as an append-only file, so that a save writes only the new rows."""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gsgd_optax.training.checkpoints.store import CorruptCheckpointError, write_durably
from gsgd_optax.training.history import Columns, History

# All checkpoints share the log, so with one copy a single bad byte would invalidate them all.
_FILE_NAMES = ("history.jsonl", "history.backup.jsonl")


class LogPrefix(NamedTuple):
    """The part of the log that belongs to a checkpoint."""

    byte_count: int = 0
    checksum: int = 0


class HistoryLog:
    """One line of JSON for each save, with the rows that are new in it."""

    def __init__(self, directory: Path, is_writer: bool) -> None:
        self._paths, self._is_writer = [directory / name for name in _FILE_NAMES], is_writer
        self._prefix = LogPrefix()
        self._restored = b""
        self.row_count = 0

    def read_history(self, prefix: LogPrefix) -> History:
        """Return the rows in `prefix`. The next append follows them."""
        for path in filter(Path.is_file, self._paths):
            content = path.read_bytes()[: prefix.byte_count]
            if LogPrefix(len(content), zlib.crc32(content)) == prefix:
                break
        else:
            raise CorruptCheckpointError(
                f"{self._paths[0]} and its backup do not match the checksum"
            )
        history = History()
        for line in content.splitlines():
            history.append_rows({name: np.array(x) for name, x in json.loads(line).items()})
        self._prefix, self._restored = prefix, content
        self.row_count = history.row_count
        return history

    def append_rows(self, rows: Columns) -> LogPrefix:
        line = b""
        if len(rows["loss"]):
            line = json.dumps({name: x.tolist() for name, x in rows.items()}).encode() + b"\n"
        for path in self._paths if self._is_writer else ():
            if self._restored and not (
                path.is_file() and path.read_bytes().startswith(self._restored)
            ):
                write_durably(path, self._restored)
            write_durably(path, line, self._prefix.byte_count)
        byte_count, checksum = self._prefix
        self._prefix, self._restored = (
            LogPrefix(byte_count + len(line), zlib.crc32(line, checksum)),
            b"",
        )
        self.row_count += len(rows["loss"])
        return self._prefix
