"""The time of `trace_roles`, against that of tracing the loss of an abstract transformer."""

import functools
import math

import jax
import jax.numpy as jnp
import optax

import gsgd_optax as gx
from benchmarks.timing import format_ratio, format_table, publish_result, time_interleaved

HEAD_SIZE, KEY_HEAD_COUNT, VOCABULARY_SIZE = 128, 8, 128_256
LAYER_COUNT, WIDTH, MLP_WIDTH = 80, 8192, 28_672


def make_params(is_scanned):
    def make_weight(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    shapes = {
        "attention_norm": (WIDTH,),
        "query": (WIDTH, WIDTH // HEAD_SIZE, HEAD_SIZE),
        "key": (WIDTH, KEY_HEAD_COUNT, HEAD_SIZE),
        "value": (WIDTH, KEY_HEAD_COUNT, HEAD_SIZE),
        "out": (WIDTH // HEAD_SIZE, HEAD_SIZE, WIDTH),
        "mlp_norm": (WIDTH,),
        "gate_up": (WIDTH, 2 * MLP_WIDTH),
        "down": (MLP_WIDTH, WIDTH),
    }
    layer = {name: make_weight(*[LAYER_COUNT] * is_scanned, *x) for name, x in shapes.items()}
    return {
        "embedding": make_weight(VOCABULARY_SIZE, WIDTH),
        "layers": layer if is_scanned else [layer] * LAYER_COUNT,
        "head": make_weight(WIDTH, VOCABULARY_SIZE),
    }


def normalize_rms(x, scale):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def rotate_halves(x):
    frequencies = 1e4 ** -jnp.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)
    angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def apply_layer(x, layer):
    h = normalize_rms(x, layer["attention_norm"])
    q, k, v = (jnp.einsum("btd,dhk->bthk", h, layer[name]) for name in ("query", "key", "value"))
    h = jax.nn.dot_product_attention(rotate_halves(q), rotate_halves(k), v, is_causal=True)
    x += jnp.einsum("bthk,hkd->btd", h, layer["out"])
    gate, up = jnp.split(normalize_rms(x, layer["mlp_norm"]) @ layer["gate_up"], 2, axis=-1)
    return x + (jax.nn.silu(gate) * up) @ layer["down"]


def compute_loss(params, tokens, wrap_layer):
    x, layers = params["embedding"][tokens], params["layers"]
    if isinstance(layers, list):
        x = functools.reduce(wrap_layer(functools.partial(apply_layer)), layers, x)
    else:
        x, _ = jax.lax.scan(lambda x, layer: (apply_layer(x, layer), None), x, layers)
    logits = x[:, :-1] @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def measure_tracing(params, wrap_layer):
    """The seconds of each kind of trace. Each call has a new function, which no cache holds."""
    tokens = jax.ShapeDtypeStruct((8, 4096), jnp.int32)

    def trace_loss(call_count):
        for _ in range(call_count):
            jax.make_jaxpr(functools.partial(compute_loss, wrap_layer=wrap_layer))(params, tokens)

    def trace_roles(call_count):
        for _ in range(call_count):
            gx.trace_roles(compute_loss, params, tokens, wrap_layer)

    return time_interleaved({"loss": trace_loss, "roles": trace_roles})


def benchmark_roles():
    loops = {
        "`scan`": (True, None),
        "a Python loop": (False, lambda layer: layer),
        "a Python loop over one `jax.checkpoint`": (False, jax.checkpoint),
    }
    rows = []
    for name, (is_scanned, wrap_layer) in loops.items():
        params = make_params(is_scanned)
        weight_count = sum(math.prod(x.shape) for x in jax.tree.leaves(params))
        seconds = measure_tracing(params, wrap_layer)
        times = (f"{1e3 * time:.0f} ms" for time in seconds.values())
        ratio = format_ratio(seconds["roles"] / seconds["loss"])
        rows.append([name, f"{weight_count / 1e9:.1f}B", *times, ratio])
    header = [f"{LAYER_COUNT} layers in", "weights", "`jax.make_jaxpr`", "`trace_roles`", "ratio"]
    publish_result("roles", format_table(header, rows))
