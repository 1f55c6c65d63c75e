"""The history in blocks that are written once, so that a save does not write every row again."""

import json
import zlib
from typing import Any

from gsgd_optax.training.checkpoints.storage import CorruptCheckpointError, StepStore
from gsgd_optax.training.history import History

# All checkpoints share the blocks, so with one copy a single bad byte would invalidate them all.
_DIRECTORIES = "history", "history.backup"
# Fewer new rows than this stay in the checkpoint's own metadata, which limits the number of files.
_MIN_BLOCK_BYTES = 2**14


class HistoryLog:
    """Each block is the JSON of some rows, by column. `row_count` rows are in blocks."""

    def __init__(self, store: StepStore) -> None:
        self._store = store
        self.row_count = self._block_count = self._checksum = 0
        self._damaged_files: dict[str, bytes] = {}

    def read_history(self, entry: dict[str, Any]) -> History:
        """Return the rows of a checkpoint's `entry`. The next block follows its blocks."""
        copies = [
            {
                f"{x}/{i}.json": self._store.read_file(f"{x}/{i}.json")
                for i in range(entry["blocks"])
            }
            for x in _DIRECTORIES
        ]
        intact = [x for x in copies if zlib.crc32(b"".join(x.values())) == entry["checksum"]]
        if not intact:
            raise CorruptCheckpointError(
                f"{self._store.path}/history and its backup do not match the checksum"
            )
        contents = list(intact[0].values())
        self._damaged_files = {
            name: content
            for files in copies
            for name, content in zip(files, contents, strict=True)
            if files[name] != content
        }
        blocks = list(map(json.loads, contents))
        self.row_count = sum(len(block["loss"]) for block in blocks)
        self._block_count, self._checksum = entry["blocks"], entry["checksum"]
        return History(*blocks, *entry["rows"])

    def write_rows(self, rows: dict[str, list[Any]]) -> dict[str, Any]:
        """Store the rows from `row_count` on, repair the copies, and return the new entry."""
        content = json.dumps(rows).encode()
        is_block = len(content) >= _MIN_BLOCK_BYTES
        copies = {f"{x}/{self._block_count}.json": content for x in _DIRECTORIES if is_block}
        if self._store.is_primary:
            for name, file_content in (self._damaged_files | copies).items():
                self._store.write_file(name, file_content)
        self._damaged_files = {}
        if is_block:
            self.row_count += len(rows["loss"])
            self._block_count += 1
            self._checksum = zlib.crc32(content, self._checksum)
        return {
            "blocks": self._block_count,
            "checksum": self._checksum,
            "rows": [rows] * (not is_block),
        }
