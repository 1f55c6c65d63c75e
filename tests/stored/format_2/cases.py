"""The runs that were stored in format 2. They use only names that the released docs show."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gsgd_optax as gx
from tests.stored.format_1 import cases as format_1
from tests.stored.format_1.cases import LEARNING_RATE, bind

STORED_STEP_COUNT, CONTINUED_STEP_COUNT = 12, 3

# Two matrices of one shape, a long fan-in, a transposed layout, and a head of a matrix's shape.
SHAPES = {
    "embedding": (7, 4),
    "first": {"kernel": (4, 36), "bias": (36,)},
    "second": {"kernel": (36, 4)},
    "third": {"weight": (36, 4)},
    "head": {"kernel": (36, 4)},
}


def make_normuon(state_dtype):
    return optax.chain(
        gx.nesterov_first_moment(0.95, state_dtype=state_dtype),
        gx.orthogonalize(),
        gx.normalize_rows(),
        gx.lr_schedule(LEARNING_RATE),
    )


def make_partitioned(preset, state_dtype):
    """`preset` on all but one leaf, inside two wrappers."""

    def get_labels(params):
        return {name: "other" if name == "third" else "main" for name in params}

    groups = {"main": preset(state_dtype=state_dtype), "other": optax.adam(LEARNING_RATE)}
    return optax.chain(optax.clip_by_global_norm(1.0), optax.partition(groups, get_labels))


def make_pytorch_muon(state_dtype):
    optimizer = gx.pytorch.muon(LEARNING_RATE, state_dtype=state_dtype)
    return optax.masked(optimizer, lambda params: jax.tree.map(lambda x: x.ndim == 2, params))


# Each factory takes `state_dtype`. Those on SHAPES come first.
MATRIX_FACTORIES = {
    "muon": bind(gx.muon),
    "pytorch.muon": make_pytorch_muon,
    "soap": bind(gx.soap, eps=1e-3, max_size=35, refresh_interval=20),
    "soap_long_sides": bind(gx.soap, eps=1e-3, refresh_interval=20),
    "auto": functools.partial(gx.auto, 100, orthogonalize=False),
    "auto_orthogonalized": functools.partial(gx.auto, 100, orthogonalize=True),
    "auto_without_horizon": functools.partial(gx.auto, orthogonalize=False),
    "auto_with_roles": functools.partial(gx.auto, 100, roles={"second": "vector"}),
    "auto_partitioned": functools.partial(make_partitioned, functools.partial(gx.auto, 100)),
    "eigenbasis": format_1.make_eigenbasis,
    "normuon": make_normuon,
}
FACTORIES = (
    format_1.FACTORIES
    | format_1.FULL_PRECISION_FACTORIES
    | {name: bind(getattr(gx, name)) for name in ("lion", "ademamix", "lamb", "lars")}
    | {"adafactor": bind(gx.adafactor, 2, momentum=0.5)}
    | {"average_params": lambda **options: gx.average_params(gx.adam(LEARNING_RATE, **options))}
    | MATRIX_FACTORIES
)

# (optimizer name, dtype of the weights, state_dtype)
STATE_CASES = [
    *((name, "float32", None) for name in FACTORIES),
    *((name, "float32", "bfloat16") for name in ("adamw", "nesterov", "muon", "soap", "auto")),
    *(
        (name, "bfloat16", "int8")
        for name in FACTORIES
        if name not in format_1.FULL_PRECISION_FACTORIES and not name.startswith(("auto_", "soap_"))
    ),
    ("adamw", "float16", None),
]
FIT_CASES = [
    *format_1.FIT_CASES,
    ("auto_without_horizon", "bfloat16", None),
    ("soap", "float32", None),
    ("muon", "float32", None),
]


def make_optimizer(case):
    return FACTORIES[case[0]](state_dtype=case[2])


def make_params(case):
    if case[0] not in MATRIX_FACTORIES:
        return format_1.make_params(case)
    rng = np.random.RandomState(0)
    return jax.tree.map(
        lambda shape: jnp.asarray(rng.normal(0, 0.3, shape), case[1]),
        SHAPES,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def compute_loss(params, batch):
    if "embedding" not in params:
        return format_1.compute_loss(params, batch)
    x = batch[0][:, :7] @ params["embedding"]
    x = jnp.tanh(x @ params["first"]["kernel"] + params["first"]["bias"])
    x = jnp.tanh(x @ params["second"]["kernel"] @ params["third"]["weight"].T)
    return jnp.mean((x @ params["head"]["kernel"] - batch[0][:, 3:7]) ** 2)


def run_fit(case, epochs, **options):
    """With an evaluation, so that the checkpoint holds the best weights too."""
    data = format_1.make_data()
    return gx.fit(
        compute_loss,
        make_params(case),
        data,
        make_optimizer(case),
        epochs=epochs,
        batch_size=None if case[0] == "auto_full_batch" else 16,
        eval_fn=lambda params: {"loss": compute_loss(params, data)},
        best_metric="eval_loss",
        **options,
    )


def run_stream_fit(steps, **options):
    """A stream that ends in the middle of a pass, with accumulation and model state."""

    def compute_noisy_loss(params, state, batch, key):
        noisy = batch[0] + 0.01 * jax.random.normal(key, batch[0].shape), batch[1]
        return compute_loss(params, noisy), {"seen": state["seen"] + len(batch[1])}

    inputs, targets = (np.split(x, 5) for x in format_1.make_data())
    return gx.fit(
        compute_noisy_loss,
        make_params(("adamw", "float32")),
        iter([*zip(inputs, targets, strict=True)] * 10),
        gx.adamw(LEARNING_RATE),
        steps=steps,
        log_every=2,
        accumulation_steps=2,
        model_state={"seen": 0},
        **options,
    )


# Leaves whose inferred roles are no longer those of 0.2.0, beside one whose role still is.
CHANGED_ROLE_SHAPES = {
    "shared.weight": (40, 4),  # A matrix, and now an embedding.
    "c_attn.weight": (4, 12),  # Its fan-in was 12, and it is now three matrices of fan-in 4.
    "c_attn.bias": (12,),
    "A_log": (6, 4),  # A matrix, and now a vector.
    "dense.kernel": (36, 4),
}
CHANGED_ROLE_CASES = [(name, "float32", None) for name in ("muon", "soap", "auto", "normuon")]
CHANGED_ROLE_CASES += [(name, "float32", "int8") for name in ("muon", "auto")]
