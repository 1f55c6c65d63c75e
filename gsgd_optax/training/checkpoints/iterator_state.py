"""An iterator's state as text. It may hold containers, numbers, strings, bytes and NumPy arrays."""

import base64
import io
import pickle
from typing import Any

from gsgd_optax.training.data.step_reader import IteratorState

_ALLOWED_NAMES = {
    "builtins": {"complex", "range"},
    "collections": {"OrderedDict", "deque"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
}


class _DataUnpickler(pickle.Unpickler):
    """Builds only data, so that a checkpoint cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED_NAMES.get(module, ()):
            raise TypeError(
                f"The state of data's iterator has a {module}.{name}, which a checkpoint cannot "
                "hold: let get_state return containers, numbers, strings, bytes or NumPy arrays."
            )
        return super().find_class(module, name)


def encode_state(state: IteratorState | None) -> str | None:
    text = state and base64.b64encode(pickle.dumps(tuple(state), protocol=4)).decode()
    decode_state(text)  # Raises now if it could not be restored.
    return text


def decode_state(text: str | None) -> IteratorState | None:
    return (
        IteratorState(*_DataUnpickler(io.BytesIO(base64.b64decode(text))).load()) if text else None
    )
