"""Forms of `data`, and invalid arguments."""

import jax.numpy as jnp
import numpy as np
import pytest

import gsgd_optax as gx
from tests.training.support import (
    DATA,
    X,
    Y,
    assert_close,
    assert_same_run,
    compute_loss,
    fit,
    make_batches,
)

BATCHES = make_batches()
COLUMNS = {name: X[:, index] for index, name in enumerate("abcd")} | {"y": Y}
TIMESTAMPS = np.c_[X[:, :3], 1.7e9 + np.arange(50.0) * 2]


def compute_column_loss(params, batch):
    return compute_loss(params, (jnp.stack([batch[name] for name in "abcd"], 1), batch["y"]))


@pytest.mark.parametrize(
    "convert", [jnp.asarray, np.asfortranarray, np.ma.array, lambda x: x.astype(">f8")]
)
def test_array_types_give_the_same_result(convert):
    result = fit([convert(X), convert(Y)], epochs=2, batch_size=np.int64(8))
    assert_same_run(result, fit(epochs=2, batch_size=8))


@pytest.mark.parametrize("kind", ["npz", "structured", "frame"])
def test_tables_are_read_as_dicts_of_columns(kind, tmp_path):
    np.savez(tmp_path / "data.npz", **COLUMNS)
    with np.load(tmp_path / "data.npz") as table:
        if kind == "structured":
            table = np.rec.fromarrays(COLUMNS.values(), names=list(COLUMNS))
        elif kind == "frame":
            table = pytest.importorskip("pandas").DataFrame(COLUMNS)
        result = fit(table, loss_fn=compute_column_loss, epochs=2)
        streamed = fit(iter([table] * 2), loss_fn=compute_column_loss, steps=2)
    assert_same_run(result, fit(COLUMNS, loss_fn=compute_column_loss, epochs=2))
    assert_close(streamed.params, result.params)


def test_a_data_frame_may_be_used_as_a_matrix():
    pandas = pytest.importorskip("pandas")
    assert_same_run(fit((pandas.DataFrame(X), pandas.Series(Y)), epochs=2), fit(epochs=2))


def test_a_column_that_is_constant_up_to_rounding_is_accepted():
    ones = np.sin(np.arange(50.0)) ** 2 + np.cos(np.arange(50.0)) ** 2
    assert np.ptp(ones) > 0
    assert fit((np.c_[X[:, :3], ones], Y), epochs=1).steps == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"x": X[:6], "y": Y[:3]}}, "x has 6 rows and y has 3"),
        ({"data": (X[:0], Y[:0])}, "data has 0 samples"),
        ({"data": (X, [1.0, 2.0])}, "1/0 is a scalar.*np.asarray"),
        ({"data": (X, Y.astype(str))}, "at 1 has dtype"),
        ({"data": (X, np.full(50, 2**40))}, "do not fit int32"),
        ({"data": iter([(X, np.full(50, 2**40))])}, "do not fit int32"),
        ({"data": ()}, "data has no arrays"),
        ({"data": iter([])}, "data yielded no batch"),
        ({"data": (X, np.ma.masked_less(Y, 0))}, "at 1 is a masked array.*filled"),
        ({"data": iter([(X, np.ma.masked_less(Y, 0))])}, "at 1 is a masked array"),
        ({"data": (TIMESTAMPS, Y)}, r"column \[3\], spans 98 near 1.7e\+09.*Subtract its mean"),
        ({"data": iter([(X, TIMESTAMPS[:, 3])])}, "data at 1 spans 98"),
        ({"data": list(zip(X, X, strict=True))}, "list of 50 items.*samples, stack them"),
        ({"data": tuple(zip(X, Y, strict=True))}, "tuple of 50 items"),
        ({"data": list(X)}, "list of 50 items"),
        ({"data": BATCHES, "batch_size": 4}, "list of 7 items.*batch_size=4"),
        ({"data": iter(BATCHES), "batch_size": 4}, "batch_size=4 applies to arrays"),
        ({"batch_size": 0}, "batch_size must be at least 1, got 0"),
        ({"accumulation_steps": 0}, "accumulation_steps must be at least 1"),
        ({"epochs": 2.5}, "epochs must be .*2.5"),
        ({"epochs": None}, "exactly one of epochs and steps"),
        ({"steps": 5}, "exactly one of epochs and steps, got epochs=1 and steps=5"),
        ({"epochs": None, "steps": 5, "checkpoint_every": 2}, "ambiguous.*checkpoint_every_steps"),
        ({"checkpoint_every_steps": 2}, "needs checkpoint_dir"),
        ({"eval_every": 2}, "without eval_fn"),
        ({"tol": -1}, "tol must be in"),
        ({"tol": 0.1, "batch_size": 8, "log_every": 2}, "compares the losses of epochs"),
        ({"grad_tol": 0.1, "batch_size": 8}, "needs the gradient of the full batch"),
        ({"callbacks": print}, "callbacks must be a list"),
        ({"best_metric": "loss"}, "needs an eval_fn"),
        ({"early_stopping_rounds": 2}, "needs best_metric"),
        ({"best_metric": "acc", "eval_fn": lambda _: {"f1": 1}}, r"scalars \['f1'\], got 'acc'"),
        ({"loss_fn": lambda p, b: b[0] @ p["w"]}, r"one real scalar, got .*\[50\].*mean"),
        ({"loss_fn": lambda p, b: (compute_loss(p, b), {})}, "one real scalar.*has_aux=True"),
        ({"has_aux": True}, r"With has_aux=True, loss_fn must return \(loss, metrics\)"),
        ({"loss_fn": lambda p, b: (p["b"], p["b"]), "has_aux": True}, "metrics must be a dict"),
        ({"loss_fn": lambda p, *_: p["b"], "model_state": {}}, r"\(loss, model_state\)"),
        ({"loss_fn": lambda p, *_: (p["b"], p["w"]), "model_state": 0}, "keep the structure"),
        ({"params": {"w": np.arange(3)}}, "no float or complex array"),
        ({"trainable": False}, "select at least one in trainable"),
        ({"trainable": {"w": True}}, "no entry for b"),
        ({"trainable": {"w": "yes", "b": "no"}}, "must be True or False"),
        ({"optimizer": gx.adam}, "optimizer must be an optax transform"),
        ({"optimizer": gx.heavy_ball()}, "lr_schedule"),
    ],
)
def test_invalid_input_names_the_cause(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**{"data": DATA, "epochs": 1} | changes)
