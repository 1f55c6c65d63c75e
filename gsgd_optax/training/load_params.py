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
    """Return the weights $W$ of the latest checkpoint that `fit` saved in `directory`.

    It reads only those arrays and takes no lock, so the run may still be training. Frozen weights
    are not in a checkpoint.

    Args:
        directory: The `checkpoint_dir` of the run.
        like: A model or pytree to fill in, whose arrays may be abstract. The result has its
            sharding and its frozen weights, and is in evaluation mode. By default the result is
            nested dicts, by path.
        best: Whether to return `best_params` in place of `params`.
        optimizer: The run's optimizer. Only a checkpoint of format 1 or 2 needs it.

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
