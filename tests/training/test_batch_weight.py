"""Losses that average over unmasked tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests.training.support import OPTIMIZER, assert_close, compute_loss, fit

TOKENS = np.random.RandomState(0).normal(1, 1, size=(8, 32)).astype(np.float32)


def make_data(lengths):
    return {"x": TOKENS[: len(lengths)], "mask": np.arange(32) < np.array(lengths)[:, None]}


def compute_token_loss(w, batch):
    return jnp.sum((w - batch["x"]) ** 2 / 2 * batch["mask"]) / batch["mask"].sum()


def count_tokens(batch):
    return batch["mask"].sum()


def fit_tokens(data, loss_fn=compute_token_loss, optimizer=OPTIMIZER, **options):
    return gx.fit(loss_fn, np.zeros(()), data, optimizer, shuffle=False, **options)


def run_reference(steps):
    """`OPTIMIZER` on each step's unmasked tokens. Returns w and the mean loss of all tokens."""
    w, trace, losses = 0.0, 0.0, []
    for tokens in steps:
        losses += list((w - tokens) ** 2 / 2)
        trace = 0.5 * trace + np.mean(w - tokens)
        w -= 0.05 * trace
    return w, np.mean(losses)


@pytest.mark.parametrize("mesh", [None, jax.make_mesh((2,), ("data",), devices=jax.devices("cpu"))])
@pytest.mark.parametrize("is_stream", [False, True])
def test_accumulation_and_the_history_weigh_by_tokens(is_stream, mesh):
    """The first step has parts of 4 and 64 tokens, and the second one a part of none."""
    data = make_data([2, 2, 32, 32, 0, 0, 5, 1])
    steps = [data["x"][rows][data["mask"][rows]] for rows in (slice(4), slice(4, 8))]
    options = {"accumulation_steps": 2, "batch_weight": count_tokens, "epochs": 1, "mesh": mesh}
    if is_stream:
        result = fit_tokens(
            [{n: x[i : i + 2] for n, x in data.items()} for i in (0, 2, 4, 6)], **options
        )
    else:
        result = fit_tokens(data, batch_size=2, **options)
    assert_close((result.params, result.history["loss"][0]), run_reference(steps))


def test_a_step_of_weight_0_changes_nothing(any_model_size):
    def compute_loss_and_mean(w, _, batch, key):
        loss = compute_token_loss(w, batch)
        return loss, (loss, {"twice": 2 * loss})

    data, options = make_data([3, 0, 7, 0]), {"has_aux": True, "model_state": 0.0, "epochs": 1}
    result = fit_tokens(
        data, compute_loss_and_mean, batch_size=1, batch_weight=count_tokens, **options
    )
    w, loss = run_reference([TOKENS[0, :3], TOKENS[2, :7]])
    assert_close((result.params, result.history["twice"][0]), (w, 2 * loss))
    assert np.isfinite(result.model_state)


def test_a_line_search_gets_no_nan_from_a_part_of_weight_0():
    options = {"accumulation_steps": 2, "batch_weight": count_tokens, "epochs": 3}
    result = fit_tokens(make_data([0, 9]), optimizer=optax.lbfgs(), **options)
    assert_close(result.params, TOKENS[1, :9].mean())


def test_sweep_weighs_by_tokens():
    data = make_data([2, 32])
    arguments = compute_token_loss, np.zeros(()), data, optax.sgd, {"learning_rate": [0.1, 1.0]}
    runs = gx.sweep(*arguments, epochs=1, accumulation_steps=2, batch_weight=count_tokens)
    assert_close(runs.best.params, data["x"][data["mask"]].mean())
    with pytest.raises(ValueError, match="negative or non-finite number at step 1"):
        gx.sweep(*arguments, epochs=1, accumulation_steps=2, batch_weight=lambda _: -1)


def compute_dropout_loss(w, state, batch, key):
    x = batch["x"] * jax.random.bernoulli(key, 0.5, batch["x"].shape)
    return compute_token_loss(w, batch | {"x": x}), state


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([2, 2, 32, 32], {}),
        ([0, 0, 32, 32], {}),
        ([2, 32], {}),
        ([2, 2, 32, 32], {"loss_fn": compute_dropout_loss, "model_state": {}}),
        ([32] * 4, {"loss_fn": lambda w, batch: jnp.sum((w - batch["x"]) ** 2)}),
    ],
    ids=["unequal", "empty part", "one sample", "dropout", "sum"],
)
def test_accumulation_of_another_mean_raises_without_batch_weight(lengths, options):
    with pytest.raises(ValueError, match=r"mean over the samples.*Pass batch_weight"):
        fit_tokens(make_data(lengths), accumulation_steps=2, epochs=1, **options)


def normalize_batch(params, mean, batch, key):
    x = batch[0] - batch[0].mean(0)
    return compute_loss(params, (x, batch[1])), 0.9 * mean + 0.1 * batch[0].mean()


@pytest.mark.parametrize(
    "options",
    [
        {"loss_fn": normalize_batch, "model_state": 0.0},
        {"loss_fn": lambda p, b: compute_loss(p, (b[0].reshape(5, 4), b[1]))},
        {"loss_fn": lambda p, b: compute_loss(p, b).astype(jnp.bfloat16)},
    ],
    ids=["batch statistics", "fixed batch size", "bfloat16"],
)
def test_accumulation_accepts_these_losses_without_batch_weight(options):
    assert fit(batch_size=5, accumulation_steps=2, epochs=1, **options).steps == 5


@pytest.mark.parametrize(
    ("batch_weight", "message"),
    [
        (3, "must be a function"),
        (lambda batch: batch["mask"].sum(1), r"one number, got shape \(2,\)"),
        (lambda batch: -count_tokens(batch), "negative or non-finite number at step 1"),
    ],
)
def test_an_invalid_batch_weight_raises(batch_weight, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_tokens(make_data([1, 2]), batch_weight=batch_weight, epochs=1)
