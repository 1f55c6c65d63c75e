"""Move a running optax or PyTorch job to `fit` with `import_state`, and compare the loss curves.

    python examples/migrate_run.py --source pytorch --plot curves.png
    python examples/migrate_run.py --source optax --quick

The original job trains an MLP on scikit-learn's digits with AdamW and cosine decay, and takes a
snapshot halfway. `fit` then continues from the snapshot twice. With the imported optimizer state,
it follows the original loss curve. With a new state, it does not.
"""

import argparse
import copy
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import gsgd_optax as gx

LEARNING_RATE, WEIGHT_DECAY = 1e-3, 0.1
Params = dict[str, dict[str, Any]]
Batch = tuple[np.ndarray, np.ndarray]


class OriginalRun(NamedTuple):
    """The losses of all steps, and the snapshot taken before step `len(losses) // 2`."""

    losses: list[float]
    params: Params
    optimizer_state: Any


def compute_loss(params: Params, batch: Batch) -> jax.Array:
    images, labels = batch
    hidden = jnp.tanh(images @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    logits = hidden @ params["output"]["kernel"] + params["output"]["bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def run_optax_job(width: int, batches: list[Batch]) -> OriginalRun:
    rng = np.random.default_rng(0)
    params = {
        name: {"kernel": jnp.asarray(rng.normal(0, m**-0.5, (m, n))), "bias": jnp.zeros(n)}
        for name, (m, n) in {"hidden": (64, width), "output": (width, 10)}.items()
    }
    schedule = optax.cosine_decay_schedule(LEARNING_RATE, len(batches))
    optimizer = optax.adamw(schedule, weight_decay=WEIGHT_DECAY)

    @jax.jit
    def run_step(params: Params, state: Any, batch: Batch) -> tuple[Params, Any, jax.Array]:
        loss, grads = jax.value_and_grad(compute_loss)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    state, losses = optimizer.init(params), []
    for step, batch in enumerate(batches):
        if step == len(batches) // 2:
            snapshot = params, state
        params, state, loss = run_step(params, state, batch)
        losses.append(float(loss))
    return OriginalRun(losses, *snapshot)


def run_pytorch_job(width: int, batches: list[Batch]) -> OriginalRun:
    import torch

    torch.manual_seed(0)
    model = torch.nn.ModuleDict(
        {"hidden": torch.nn.Linear(64, width), "output": torch.nn.Linear(width, 10)}
    )
    # With named parameters, import_state matches "hidden.weight" to params["hidden"]["kernel"].
    optimizer = torch.optim.AdamW(
        model.named_parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY
    )
    scheduler, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches)), []
    for step, (images, labels) in enumerate(batches):
        if step == len(batches) // 2:
            layers, state_dict = copy.deepcopy((model, optimizer.state_dict()))
        logits = model["output"](torch.tanh(model["hidden"](torch.from_numpy(images))))
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    params = {
        name: {"kernel": layer.weight.detach().numpy().T, "bias": layer.bias.detach().numpy()}
        for name, layer in layers.items()
    }
    return OriginalRun(losses, params, state_dict)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--source", choices=["optax", "pytorch"], default="optax")
    parser.add_argument("--quick", action="store_true", help="a narrow model and fewer steps")
    parser.add_argument("--plot", help="the image file to save the curves to")
    arguments = parser.parse_args()
    width, step_count = (32, 200) if arguments.quick else (4096, 2000)
    # By default, a GPU multiplies in TF32, which is too imprecise to compare the loss curves.
    jax.config.update("jax_default_matmul_precision", "highest")
    images, labels = load_digits(return_X_y=True)
    indices = np.random.default_rng(0).integers(len(labels), size=(step_count, 64))
    batches = [(np.float32(images[rows] / 16), labels[rows]) for rows in indices]

    # The state does not record hyperparameters, so the new optimizer gets the original ones.
    schedule = optax.cosine_decay_schedule(LEARNING_RATE, step_count)
    if arguments.source == "optax":
        original = run_optax_job(width, batches)
        optimizer = gx.adamw(schedule, weight_decay=WEIGHT_DECAY)
    else:
        original = run_pytorch_job(width, batches)
        optimizer = gx.pytorch.adamw(schedule, weight_decay=WEIGHT_DECAY)
    imported_state = gx.import_state(optimizer, original.params, original.optimizer_state)

    snapshot_step = step_count // 2
    curves, errors = {arguments.source: original.losses}, {}
    for name, opt_state in {"imported state": imported_state, "new state": None}.items():
        result = gx.fit(
            compute_loss,
            original.params,
            batches[snapshot_step:],
            optimizer,
            opt_state=opt_state,
            steps=step_count - snapshot_step,
            log_every=1,
        )
        curves[name] = np.concatenate([original.losses[:snapshot_step], result.history["loss"]])
        errors[name] = np.abs(curves[name] / original.losses - 1).max()
        print(f"{name}: the loss differs from {arguments.source}'s by up to {errors[name]:.1e}")
    assert errors["imported state"] < 1e-3
    assert errors["new state"] > 1e-2

    if arguments.plot:
        axes = gx.plot.convergence(curves)
        axes.axvline(snapshot_step, color="gray", linestyle="dotted")
        axes.set_xlabel("step")
        axes.figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
