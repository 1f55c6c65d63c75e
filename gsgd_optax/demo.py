"""Train a small Flax network on scikit-learn's digits with four optimizers."""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import gsgd_optax as gx
from gsgd_optax.extras import needs_extra

with needs_extra("demo"):
    from flax import linen as nn
    from matplotlib.figure import Figure
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

EPOCHS, BATCH_SIZE = 30, 64


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m gsgd_optax.demo", description=__doc__)
    parser.add_argument("--output", type=Path, default="gsgd_demo.png", help="the path of the plot")
    output = parser.parse_args(argv).output

    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(
        images / 16, labels, test_size=0.2, stratify=labels, random_state=0
    )
    model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(10)])
    params = jax.jit(model.init)(jax.random.key(0), x[:1])
    predict = jax.jit(model.apply)

    def compute_loss(params: Any, batch: Any) -> jax.Array:
        logits = model.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    def evaluate_held_out(params: Any) -> dict[str, Any]:
        return {"error": np.mean(np.argmax(np.asarray(predict(params, x_test)), 1) != y_test)}

    optimizers = {
        "SGD": gx.sgd(0.2),
        "Heavy ball": optax.chain(gx.heavy_ball(0.9), gx.lr_schedule(0.2)),
        "Nesterov": gx.nesterov(0.2, 0.9),
        "Generalized SGD": optax.chain(
            gx.ema_second_moment(0.999),
            gx.variance_correction(1e-8),
            gx.ema_first_moment(0.9),
            gx.heavy_ball(0.5),
            gx.lr_schedule(3e-3),
        ),
    }
    print(f"{'optimizer':<16}{'training loss':>15}{'held-out accuracy':>20}")
    runs = {}
    for name, optimizer in optimizers.items():
        runs[name] = gx.fit(
            compute_loss,
            params,
            (x, y),
            optimizer,
            epochs=EPOCHS,
            batch_size=BATCH_SIZE,
            eval_fn=evaluate_held_out,
            progress=False,
        )
        history = runs[name].history
        loss, accuracy = history["loss"][-1], 1 - history["error"][-1]
        print(f"{name:<16}{loss:>15.4f}{accuracy:>20.1%}", flush=True)

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    gx.plot.convergence(runs, ax=left).set_ylabel("training loss")
    gx.plot.convergence(runs, key="error", ax=right).set_ylabel("held-out error rate")
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=120)
    print(f"Saved the curves to {output}")


if __name__ == "__main__":
    main()
