"""Converting the metadata of formats 1 and 2 to that of the current format."""

import json
import re
import zlib
from typing import Any

from gsgd_optax.training.checkpoints import iterator_state
from gsgd_optax.training.checkpoints.storage import CorruptCheckpointError, StepStore
from gsgd_optax.training.data.step_reader import IteratorState


def list_format_1_paths(store: StepStore) -> list[str]:
    """Return the `epoch_<n>` directories, latest first, except those that `fit` did not write."""

    def is_own_checkpoint(path: str) -> bool:
        if not store.list_names(path) & {"_CHECKPOINT_METADATA", "manifest.ocdbt"}:
            return False
        try:
            return _read_custom_metadata(store, path).get("gsgd_optax_format") == 1
        except (FileNotFoundError, ValueError):
            return True  # It is reported as corrupt when it is read.

    matches = (re.fullmatch(r"epoch_([1-9]\d*)", x) for x in store.list_names(store.directory))
    epochs = sorted((int(match[1]) for match in matches if match), reverse=True)
    return list(filter(is_own_checkpoint, (f"{store.directory}/epoch_{x}" for x in epochs)))


def _read_custom_metadata(store: StepStore, path: str) -> dict[str, Any]:
    content = store.files.cat_file(f"{path}/_CHECKPOINT_METADATA")
    return json.loads(content).get("custom_metadata") or {}


def read_format_1(store: StepStore, path: str) -> dict[str, Any]:
    try:
        stored = _read_custom_metadata(store, path)
    except (FileNotFoundError, ValueError) as error:
        raise CorruptCheckpointError(f"{path}: {error}") from error
    settings, epoch = stored["run"], int(path.rpartition("_")[2])
    step = epoch * -(-settings["data size"] // settings["batch_size"])
    return {
        "gsgd_optax_format": 1,
        "settings": {n: x for n, x in settings.items() if not n.startswith(("fixed", "held_loss"))},
        "arrays": [{"held_loss": "multi_steps_loss"}.get(x, x) for x in stored["arrays"]],
        "fingerprints": {},
        "position": [step, epoch, 0],
        "history": {"blocks": 0, "checksum": 0, "rows": [stored["history"]]},
        "metric_totals": {},
        "last_loss": stored["history"]["loss"][-1],
        "exhausted_length": 0,
        "evaluated_step": step,
        "best": None,
        "iterator_state": None,
    }


def convert_format_2(store: StepStore, stored: dict[str, Any]) -> dict[str, Any]:
    byte_count, checksum = stored["history"]
    logs = (store.read_file(x)[:byte_count] for x in ("history.jsonl", "history.backup.jsonl"))
    log = next((x for x in logs if (len(x), zlib.crc32(x)) == (byte_count, checksum)), None)
    if log is None:
        raise CorruptCheckpointError(
            f"{store.path}/history.jsonl and its backup do not match the checksum"
        )
    state = None
    if stored["iterator_state"]:
        epoch, batch_count, value, is_bytes = stored["iterator_state"]
        state = IteratorState(epoch, batch_count, value.encode() if is_bytes else value)
    step, epoch, _ = stored["position"]
    if stored["metric_totals"]:
        stored["metric_totals"]["step"] = [step, 1]
    return stored | {
        "fingerprints": {name: stored["fingerprints"][name] for name in ("data", "frozen_params")},
        "history": {"blocks": 0, "checksum": 0, "rows": list(map(json.loads, log.splitlines()))},
        "exhausted_length": step if epoch == 1 else 0,
        "iterator_state": iterator_state.encode_state(state),
    }
