"""`sgd` and `gx.pytorch` against PyTorch's own numbers."""

import inspect
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import gsgd_optax as gx
from tests.helpers import (
    START,
    apply_gradients,
    assert_close,
    compute_gradient,
    compute_quadratic,
    run_optimizer,
)


@pytest.fixture
def torch(x64):
    torch = pytest.importorskip("torch")
    torch.set_default_dtype(torch.float64)  # NAdam keeps a scalar in the default dtype.
    yield torch
    torch.set_default_dtype(torch.float32)


def decay_rate(k):
    return 0.02 / (1 + 0.05 * k)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_sgd_equals_torch_over_its_option_grid(momentum, torch):
    for dampening, decay, nesterov, maximize in itertools.product(
        [0, 0.3], [0.1], [False, True], [False, True]
    ):
        if nesterov and (dampening or not momentum):
            continue
        options = {
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        weight = torch.tensor(START, requires_grad=True)
        baseline = torch.optim.SGD([weight], **options)
        for k in range(30):
            baseline.param_groups[0]["lr"] = decay_rate(k)
            weight.grad = torch.tensor(compute_gradient(weight.detach().numpy()))
            baseline.step()
        assert_close(
            run_optimizer(gx.sgd(decay_rate, **options), compute_quadratic, START, 30)[-1],
            weight.detach().numpy(),
        )


CLASSES = "SGD Adam AdamW NAdam RAdam Adamax Adagrad Adadelta RMSprop"
ADAM = {"betas": (0.7, 0.95), "eps": 1e-3, "weight_decay": 0.1}
OPTIONS = [
    *((name, {"maximize": True, "weight_decay": 0.1}) for name in CLASSES.split()),
    *((name, ADAM) for name in ("Adam", "AdamW", "NAdam", "RAdam", "Adamax")),
    *((name, ADAM | {"decoupled_weight_decay": True}) for name in ("Adam", "NAdam", "RAdam")),
    *((name, ADAM | {"amsgrad": True}) for name in ("Adam", "AdamW")),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("NAdam", {"momentum_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-3}),
    ("Adadelta", {"rho": 0.5, "eps": 1e-3}),
    ("RMSprop", {"alpha": 0.9, "eps": 1e-3, "momentum": 0.9}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
]


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_follows_torch_for_200_steps(name, options, torch):
    grads = np.random.default_rng(0).normal(size=(200, 6)) * np.geomspace(3, 0.1, 200)[:, None]
    weight = torch.tensor(START, requires_grad=True)
    baseline = getattr(torch.optim, name)([weight], **options)
    for k, g in enumerate(grads):
        baseline.param_groups[0]["lr"] = decay_rate(k)
        weight.grad = torch.tensor(g)
        baseline.step()
    actual = getattr(gx.pytorch, name.lower())(decay_rate, **options)
    assert_close(apply_gradients(actual, START, grads)[0], weight.detach().numpy(), 1e-10)


@pytest.mark.parametrize("name", [*CLASSES.split(), "Muon"])
def test_has_torch_argument_names_order_and_defaults(name, torch):
    ignored = ("params", "foreach", "capturable", "differentiable", "fused")
    ignored += ("state_dtype", "residual_bits", "roles", "ns_dtype")
    actual, expected = (
        {
            p.name: p.default
            for p in inspect.signature(make).parameters.values()
            if p.name not in ignored
        }
        for make in (getattr(gx.pytorch, name.lower()), getattr(torch.optim, name))
    )
    assert actual == expected
    assert list(actual)[:-2] == list(expected)[:-2]


@pytest.mark.parametrize(
    ("optimizer", "weight", "grads", "expected"),
    [
        (gx.pytorch.sgd(0.1, 0.9, 0.5), 0.0, [1.0] * 3, -0.416),
        (gx.pytorch.sgd(0.1, weight_decay=0.5, maximize=True), 1.0, [1.0], 1.05),
        (gx.pytorch.adam(0.1, weight_decay=0.1), 1.0, [0.0], 0.9),
        (gx.pytorch.rmsprop(), 0.0, [1.0], -0.1),
        (
            gx.pytorch.rmsprop(lambda k: jnp.where(k, 0.01, 0.1), 0.9, momentum=0.9),
            0.0,
            [1.0] * 2,
            -0.36763,
        ),
        (gx.pytorch.adam(0.1, amsgrad=True), 0.0, [10.0, 1.0, 1.0], -0.237395),
    ],
)
def test_gives_the_numbers_that_differ_from_optax_conventions(optimizer, weight, grads, expected):
    assert_close(apply_gradients(optimizer, weight, np.array(grads))[0], expected, 2e-6)


@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}],
)
def test_muon_follows_torch_to_bfloat16_rounding(options, torch):
    rng = np.random.default_rng(0)
    for shape, scale in ((48, 16), 1.0), ((16, 20), 1e-7):
        start, grads = rng.normal(size=shape), scale * rng.normal(size=(20, *shape))
        weight = torch.tensor(start, requires_grad=True)
        baseline = torch.optim.Muon([weight], 0.05, **options)
        for g in grads:
            weight.grad = torch.tensor(g)
            baseline.step()
        names = "weight", "qkv.weight", "embed.weight", "w1", "kernel"
        params, grads = ({k: x.mT if k == "kernel" else x for k in names} for x in (start, grads))
        actual = apply_gradients(gx.pytorch.muon(0.05, **options), params, grads)[0]
        expected = weight.detach().numpy()
        for x in (actual | {"kernel": actual["kernel"].T}).values():
            assert np.linalg.norm(x - expected) < 0.015 * np.linalg.norm(expected - start)


def test_muon_raises_on_a_vector():
    optimizer, params = gx.pytorch.muon(), {"bias": jnp.ones(3)}
    with pytest.raises(ValueError, match=r"only matrices, but bias.*optax\.partition"):
        optimizer.update(params, optimizer.init(params), params)
