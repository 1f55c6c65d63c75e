"""Importing the optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into one that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with the '{extra}' extra of gsgd-optax: "
            f'in a clone, run pip install ".[{extra}]"',
            name=error.name,
        ) from error
