"""`load_params`: the weights of a checkpoint, without the code that trained them."""

import os
from typing import Any

from gsgd_optax.core.trees import Tree


def load_params(
    directory: str | os.PathLike[str],
    like: Tree = None,
    *,
    best: bool = False,
    optimizer: Any = None,
) -> Tree:
    """Load the trained weights $W$ from the latest checkpoint that `fit` saved in `directory`.

    They equal `result.params` at that checkpoint. You need no optimizer and no training code, and
    the run may still be training.

    Args:
        directory: The `checkpoint_dir` of the run.
        like: The model or pytree that was trained, as a template. The result has its type and
            sharding, and is in evaluation mode. Its trained arrays may be abstract. Frozen weights
            are not in a checkpoint, so they are taken from it. Without `like`, the result is
            nested dicts of arrays.
        best: Whether to return the run's `best_params` instead of its latest weights.
        optimizer: The run's optimizer. Only a checkpoint from version 0.2.0 or earlier needs it.

    Examples:
        >>> import tempfile
        >>> directory, params = tempfile.TemporaryDirectory(), {"w": jnp.zeros(())}
        >>> loss = lambda params, x: jnp.mean((params["w"] - x) ** 2)
        >>> options = {"epochs": 1, "checkpoint_dir": directory.name}
        >>> result = gx.fit(loss, params, jnp.ones(4), gx.sgd(0.5), **options)
        >>> print(gx.load_params(directory.name)["w"])
        1.0
        >>> directory.cleanup()
    """
    from gsgd_optax.training.checkpoints import export

    return export.load_params(directory, like, best, optimizer)
