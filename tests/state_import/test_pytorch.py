"""A PyTorch `state_dict()` continues the run that PyTorch continues."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests.state_import import runs

torch = pytest.importorskip("torch")

OPTIMIZERS = [
    *((x, {}) for x in ("SGD", "Adam", "AdamW", "NAdam", "Adamax", "Adadelta", "RMSprop")),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("Adam", {"amsgrad": True}),
    ("NAdam", {"momentum_decay": 5.0}),
    ("RAdam", {"betas": (0.9, 0.9)}),
    ("Adagrad", {"lr_decay": 0.5}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
]


def make_tensors(shapes=runs.SHAPES):
    """In reverse order, so that positions differ from those of JAX's sorted keys."""
    arrays = reversed(runs.make_tree(0, shapes=shapes).items())
    return {name: torch.tensor(np.asarray(x), requires_grad=True) for name, x in arrays}


def run_torch_steps(optimizers, tensors, steps):
    shapes = {name: tuple(tensors[name].shape) for name in sorted(tensors)}
    for step in steps:
        for name, grad in runs.make_tree(100 + step, shapes=shapes).items():
            tensors[name].grad = torch.tensor(np.asarray(grad), dtype=tensors[name].dtype)
        for optimizer in optimizers:
            optimizer.step()
    return {name: jnp.array(tensors[name].detach().float().numpy()) for name in shapes}


def assert_run_continues(theirs, tensors, ours, tolerance=1e-3):
    params = run_torch_steps(theirs, tensors, range(3))
    state_dicts = [optimizer.state_dict() for optimizer in theirs]
    state = gx.import_state(ours, params, state_dicts if len(theirs) > 1 else state_dicts[0])
    chex.assert_trees_all_equal_shapes_and_dtypes(state, ours.init(params))
    expected = run_torch_steps(theirs, tensors, range(3, 7))  # This changes its tensors in place.
    actual, _ = runs.run_steps(ours, params, state, range(3, 7))
    assert runs.compute_relative_error(actual, expected, params) < tolerance


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_optimizer_continues(name, options):
    tensors = make_tensors()
    theirs = getattr(torch.optim, name)(tensors.values(), lr=0.1, **options)
    assert_run_continues([theirs], tensors, getattr(gx.pytorch, name.lower())(0.1, **options))


def test_muon_beside_adamw_continues_in_a_partition():
    tensors = make_tensors({"bias": (3,), "weight": (40, 3)})
    muon = torch.optim.Muon([tensors["weight"]], 0.1, ns_steps=1)
    theirs = muon, torch.optim.AdamW([tensors["bias"]], 0.1)
    groups = {"weight": gx.pytorch.muon(0.1, ns_steps=1), "bias": gx.pytorch.adamw(0.1)}
    ours = optax.partition(groups, {name: name for name in groups})
    assert_run_continues(theirs, tensors, ours, tolerance=0.02)  # Both iterate in bfloat16.


def test_injected_schedule_continues_at_the_step():
    tensors = make_tensors()
    theirs = torch.optim.Adagrad(tensors.values(), 0.1, lr_decay=0.5)
    ours = optax.inject_hyperparams(gx.pytorch.adagrad)(lambda k: 0.1 / (1 + 0.5 * k))
    assert_run_continues([theirs], tensors, optax.chain(optax.clip(1e3), ours))


def make_state_dict(shapes, has_names=True, optimizer_type=torch.optim.Adam, **options):
    """A `state_dict()` after one step, and each parameter's state by name."""
    tensors = make_tensors(shapes)
    optimizer = optimizer_type(tensors.items() if has_names else tensors.values(), **options)
    run_torch_steps([optimizer], tensors, [0])
    states = {name: optimizer.state[x] for name, x in tensors.items()}
    return optimizer.state_dict(), {
        name: {key: x.numpy() for key, x in state.items()} for name, state in states.items()
    }


def import_first_moment(params, state_dict, **options):
    return optax.tree.get(gx.import_state(gx.pytorch.adam(), params, state_dict, **options), "mu")


def test_names_give_the_order_and_the_layout_of_flax():
    shapes = {"layers.0.weight": (3, 3), "embed.weight": (3, 3), "norm.weight": (3,)}
    shapes |= {"layers.0.bias": (3,), "conv.weight": (4, 3, 2, 2)}
    state_dict, states = make_state_dict(shapes)
    mu = {name: state["exp_avg"] for name, state in states.items()}
    expected = {
        "layers_0": {"kernel": mu["layers.0.weight"].T, "bias": mu["layers.0.bias"]},
        "embed": {"embedding": mu["embed.weight"]},
        "norm": {"scale": mu["norm.weight"]},
        "conv": {"kernel": np.einsum("oihw->hwio", mu["conv.weight"])},
    }
    actual = import_first_moment({"params": expected}, state_dict)
    chex.assert_trees_all_equal(actual["params"], expected)
    chex.assert_trees_all_equal(import_first_moment(mu, state_dict), mu)


@pytest.mark.parametrize(("name", "layout"), [("weight", np.transpose), ("kernel", np.asarray)])
def test_a_square_layer_takes_the_orientation_that_the_other_layers_show(name, layout):
    state_dict, states = make_state_dict(
        {"a.weight": (8, 4), "b.weight": (8, 8), "c.weight": (2, 8)}
    )
    expected = {key[0]: {name: layout(state["exp_avg"])} for key, state in states.items()}
    chex.assert_trees_all_equal(import_first_moment(expected, state_dict), expected)
    with pytest.raises(ValueError, match=f"2 orders of the axes.*b/{name}"):
        import_first_moment(expected | {"c": {name: expected["c"][name].T}}, state_dict)


@pytest.mark.parametrize("optimizer", [gx.pytorch.adam(), gx.adamw(1e-3)])
def test_other_betas_raise_with_both_values_unless_they_are_accepted(optimizer):
    params, (state_dict, _) = runs.make_tree(0), make_state_dict(runs.SHAPES, betas=(0.9, 0.95))
    with pytest.raises(ValueError, match=r"betas\[1\]=0.95, and the optimizer has 0.999\."):
        gx.import_state(optimizer, params, state_dict)
    state = gx.import_state(optimizer, params, state_dict, check_hyperparameters=False)
    assert gx.diagnostics(state)["step"] == 1


@pytest.mark.parametrize("name", ["Adam", "SGD"])
def test_groups_with_different_learning_rates_need_a_partition(name):
    tensors, rates = make_tensors(), {"bias": 1e-4, "kernel": 1e-2}
    theirs = getattr(torch.optim, name)([{"params": tensors[x], "lr": rates[x]} for x in rates])
    make = getattr(gx.pytorch, name.lower())
    groups = {label: make(rate) for label, rate in rates.items()}
    assert_run_continues([theirs], tensors, optax.partition(groups, {x: x for x in groups}))
    with pytest.raises(ValueError, match=r"learning rates \[0.0001, 0.01\].*optax.partition"):
        gx.import_state(make(1e-2), runs.make_tree(0), theirs.state_dict())


def test_param_map_selects_splits_and_transposes():
    state_dict, states = make_state_dict({"qk": (6, 3), "bias": (3,)})
    fused = states["qk"]["exp_avg"]
    expected = {"q": fused[:3].T, "k": fused[3:].T, "bias": states["bias"]["exp_avg"]}
    param_map = {"q": ("qk", lambda x: x[:3].T), "k": (1, lambda x: x[3:].T)}
    for form in (param_map, param_map.get):
        actual = import_first_moment(expected, state_dict, param_map=form)
        chex.assert_trees_all_equal(actual, expected)


def test_flat_list_is_matched_by_position():
    state_dict, states = make_state_dict({"a": (3,), "b": (3,)}, has_names=False)
    expected = [states["b"]["exp_avg"], states["a"]["exp_avg"]]
    chex.assert_trees_all_equal(import_first_moment(expected, state_dict), expected)


@pytest.mark.parametrize(
    ("torch_shapes", "shapes", "has_names", "param_map", "message"),
    [
        ({"a": (3,), "b": (3,)}, None, False, None, "a, b of shape .* cannot be told apart"),
        ({"w": (3, 3)}, None, False, None, r"2 orders of the axes.*'w': \(0, lambda"),
        ({"weight": (3, 3, 2)}, {"kernel": (2, 3, 3)}, True, None, "2 orders of the axes"),
        ({"a": (3,)}, {"b": (3,)}, True, None, r"b matches no single one of .*\['a'\]"),
        ({"a": (3,)}, {"a": (4,)}, False, None, r"no parameter of the shape \(4,\) of a"),
        ({"a": (3,), "b": (4,)}, {"a": (3,)}, True, None, "state/0/exp_avg has no counterpart"),
        ({"a": (3,)}, None, False, {"a": "a"}, "no param_names: use indices"),
        ({"a": (3,)}, None, True, {"b": 0}, "'b', which is not a path"),
        ({"a": (3,)}, None, True, {"a": (0, lambda x: x[1:])}, r"a has the shape \(2,\)"),
    ],
)
def test_ambiguous_match_raises(torch_shapes, shapes, has_names, param_map, message):
    state_dict, _ = make_state_dict(torch_shapes, has_names)
    params = runs.make_tree(0, shapes=shapes or torch_shapes)
    with pytest.raises(ValueError, match=message):
        import_first_moment(params, state_dict, param_map=param_map)


@pytest.mark.parametrize(
    ("name", "options", "optimizer", "message"),
    [
        ("Adam", {}, gx.pytorch.adamax(), "square_avg is missing"),
        ("Adam", {}, gx.pytorch.nadam(), "mu_product is missing"),
        ("NAdam", {}, gx.pytorch.adam(), "mu_product has no counterpart"),
        ("Adam", {"amsgrad": True}, gx.pytorch.adam(), "max_exp_avg_sq has no counterpart"),
        ("SGD", {"momentum": 0.9}, gx.pytorch.sgd(), "momentum_buffer has no counterpart"),
        ("RMSprop", {"momentum": 0.9}, gx.rmsprop(0.1, momentum=0.9), "nothing for last_step"),
        ("SGD", {}, gx.pytorch.adam(), "SGD's, whose state has no mu"),
        ("SGD", {}, optax.chain(gx.pytorch.sgd(), optax.ema(0.9)), "nothing for EmaState"),
    ],
)
def test_other_optimizer_raises(name, options, optimizer, message):
    state_dict, _ = make_state_dict(runs.SHAPES, True, getattr(torch.optim, name), **options)
    with pytest.raises(ValueError, match=message):
        gx.import_state(optimizer, runs.make_tree(0), state_dict)


def test_parameter_without_a_gradient_keeps_its_initial_state():
    state_dict, states = make_state_dict(runs.SHAPES, has_names=False)
    del state_dict["state"][1]
    expected = {"kernel": states["kernel"]["exp_avg"], "bias": np.zeros(3, np.float32)}
    chex.assert_trees_all_equal(import_first_moment(runs.make_tree(0), state_dict), expected)


def test_step_count_is_required_where_the_source_has_none_or_several():
    params = runs.make_tree(0)
    state_dict, _ = make_state_dict(runs.SHAPES)
    state_dict["state"][0]["step"] += 4
    with pytest.raises(ValueError, match="state/1/step is 1 and another is 5"):
        gx.import_state(gx.pytorch.adam(), params, state_dict)
    theirs = torch.optim.SGD(make_tensors().values())
    torch.optim.lr_scheduler.ExponentialLR(theirs, 0.5)
    with pytest.raises(ValueError, match="a scheduler was used"):
        gx.import_state(gx.pytorch.sgd(), params, theirs.state_dict())
    for optimizer, source in (
        (gx.pytorch.adam(), state_dict),
        (gx.pytorch.sgd(), theirs.state_dict()),
    ):
        assert gx.diagnostics(gx.import_state(optimizer, params, source, step_count=4))["step"] == 4


def test_bfloat16_tensors_become_compact_centered_state():
    options = {"alpha": 0.5, "centered": True}
    state_dict, states = make_state_dict(runs.SHAPES, True, torch.optim.RMSprop, **options)
    for state in state_dict["state"].values():
        state["square_avg"] = state["square_avg"].bfloat16()
    optimizer = gx.pytorch.rmsprop(**options, state_dtype=jnp.int8)
    variance = optax.tree.get(gx.import_state(optimizer, runs.make_tree(0), state_dict), "variance")
    expected = {name: x["square_avg"] - x["grad_avg"] ** 2 for name, x in states.items()}
    chex.assert_trees_all_close(jax.device_get(gx.unpack(variance)), expected, rtol=0.08, atol=1e-7)
