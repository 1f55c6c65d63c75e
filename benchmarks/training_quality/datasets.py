"""Data that is on the machine or generated, and one pretrained model from Hugging Face."""

import collections
import functools
import itertools
import os
import re
import subprocess
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.feature_extraction.image import extract_patches_2d

CACHE_DIRECTORY = Path(os.environ.get("GSGD_BENCHMARK_CACHE", Path.home() / ".cache/gsgd_optax"))
SECTION_COUNT = 30
GPT2_WORD_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Dataset(NamedTuple):
    train: tuple
    held_out: tuple
    pretrained: dict | None = None


def split_dataset(inputs, targets, held_out_count=4096):
    arrays = [x.astype(np.float32 if x.dtype.kind == "f" else np.int32) for x in (inputs, targets)]
    return Dataset(
        tuple(x[:-held_out_count] for x in arrays), tuple(x[-held_out_count:] for x in arrays)
    )


def cache_arrays(build_arrays):
    """Store the dict of arrays that `build_arrays` returns in `CACHE_DIRECTORY`."""

    @functools.wraps(build_arrays)
    def load_arrays(*arguments):
        name = "_".join(map(str, (build_arrays.__name__.removeprefix("build_"), *arguments)))
        path = CACHE_DIRECTORY / f"{name}.npz"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_suffix(f".{os.getpid()}.npz")
            np.savez_compressed(temporary_path, **build_arrays(*arguments))
            temporary_path.replace(path)
        return dict(np.load(path))

    return load_arrays


@cache_arrays
def build_source_tokens(vocabulary_size, token_count):
    """Tokenize the installed packages' Python files, in random order, with a BPE of their own."""
    import rustbpe

    paths = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    paths = [path for path in paths if 2_000 < path.stat().st_size < 60_000]
    np.random.default_rng(0).shuffle(paths)
    texts = (path.read_text("ascii", "ignore") for path in paths)
    # The text is ASCII, so the 128 other bytes need no token.
    tokenizer, sample = rustbpe.Tokenizer(), itertools.islice(texts, 300)
    tokenizer.train_from_iterator(sample, vocabulary_size + 128, pattern=GPT2_WORD_PATTERN)
    files = []
    for text in texts:
        tokens = np.array(tokenizer.encode(text), np.uint16)
        files.append(np.where(tokens < 256, tokens, tokens - 128))
        if (token_count := token_count - len(files[-1])) <= 0:
            break
    return {"tokens": np.concatenate(files)}


def load_source_code(length, vocabulary_size, token_count, held_out_count):
    """Split into windows of `length`, and hold out `held_out_count` tokens of the last 5%."""
    tokens = build_source_tokens(vocabulary_size, token_count)["tokens"]
    windows = tokens[: len(tokens) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    train, rest = np.split(windows, [len(windows) * 19 // 20])
    held_out = np.random.default_rng(0).permutation(rest)[: held_out_count // length]
    windows = np.concatenate([train, held_out])
    return split_dataset(windows[:, :-1], windows[:, 1:], len(held_out))


@cache_arrays
def build_package_descriptions():
    """Tokenize Debian's package descriptions, and keep the MiniLM weights that they need."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Padding, Tokenizer, Truncation

    index = subprocess.check_output(["apt-cache", "dumpavail"], text=True)
    records = [
        dict(re.findall(r"^(Package|Source|Description|Section): (.*)", record, re.MULTILINE))
        for record in index.strip().split("\n\n")
    ]
    rng = np.random.default_rng(0)
    rng.shuffle(records)
    # Binary packages of one source package have almost the same description.
    records = {r.get("Source", r["Package"]).split()[0]: r for r in records}.values()
    counts = collections.Counter(record["Section"] for record in records)
    sections = [section for section, _ in counts.most_common(SECTION_COUNT)]
    records = [record for record in records if record["Section"] in sections][:16_384]
    rng.shuffle(records)
    encodings = (
        Tokenizer.from_pretrained(MINILM)
        .compile()
        .encode_batch(
            [record["Description"] for record in records],
            padding=Padding(length=16),
            truncation=Truncation(16),
        )
    )
    tokens = np.array([encoding.ids for encoding in encodings])
    used_tokens, tokens = np.unique(tokens, return_inverse=True)
    weights = load_file(hf_hub_download(MINILM, "model.safetensors"))
    for name, rows in (("word", used_tokens), ("position", slice(16))):
        key = f"embeddings.{name}_embeddings.weight"
        weights[key] = weights[key][rows]
    return {
        "tokens": tokens.reshape(-1, 16).astype(np.uint16),
        "labels": np.array([sections.index(record["Section"]) for record in records], np.uint8),
    } | {
        name: array.astype(np.float16)
        for name, array in weights.items()
        if "pooler" not in name and "position_ids" not in name
    }


def load_package_descriptions(layer_count, held_out_count):
    arrays = build_package_descriptions()
    dataset = split_dataset(arrays.pop("tokens"), arrays.pop("labels"), held_out_count)
    pretrained = collections.defaultdict(dict)
    for name, array in arrays.items():
        if name.startswith("encoder") and int(name.split(".")[2]) >= layer_count:
            continue
        module, kind = name.rsplit(".", 1)
        if kind == "weight":
            is_table = module.endswith("_embeddings")
            kind = "embedding" if is_table else "kernel" if array.ndim == 2 else "scale"
        module = module.removeprefix("embeddings.").removeprefix("encoder.")
        pretrained[module][kind] = (array.T if kind == "kernel" else array).astype(np.float32)
    return dataset._replace(pretrained=dict(pretrained))


@cache_arrays
def build_mnist1d():
    from mnist1d.data import get_dataset_args, make_dataset

    arguments = get_dataset_args()
    arguments.num_samples = 30_000
    arrays = make_dataset(arguments)
    return {
        "inputs": np.concatenate([arrays["x"], arrays["x_test"]]).astype(np.float16),
        "targets": np.concatenate([arrays["y"], arrays["y_test"]]).astype(np.uint8),
    }


def load_mnist1d():
    return split_dataset(**build_mnist1d())


@cache_arrays
def build_reference_text():
    """Encode the Python language reference, as `pydoc` ships it, in ASCII."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    return {"characters": np.frombuffer(text.encode("ascii", "ignore"), np.uint8)}


def sample_text_windows(length):
    characters = build_reference_text()["characters"]
    windows = characters[: len(characters) // length * length].reshape(-1, length)
    return np.random.default_rng(0).permutation(windows)


def load_character_sequences():
    windows = sample_text_windows(33)
    return split_dataset(windows[:, :-1], windows[:, 1:], 2048)


def load_character_contexts():
    windows = sample_text_windows(9)
    return split_dataset(windows[:, :-1], windows[:, -1], 8192)


def sample_patches(name, size, count):
    image = datasets.load_sample_image(name)
    return extract_patches_2d(image, (size, size), max_patches=count, random_state=0) / 255


def load_patches():
    patches = sample_patches("china.jpg", 6, 20_000).reshape(20_000, -1)
    return split_dataset(patches, patches)


def load_noisy_patches():
    clean = sample_patches("flower.jpg", 8, 10_000)
    return split_dataset(clean + np.random.default_rng(0).normal(0, 0.1, clean.shape), clean, 2048)


def load_digits(reconstruct=False):
    images, labels = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images = images[order] / 16
    return split_dataset(images, images if reconstruct else labels[order], 512)


def load_digits_on_photographs():
    """Add each digit to 16 × 16 patches of a photograph, at random offsets and with noise."""
    rng, digits = np.random.default_rng(0), load_digits()
    images, labels = (np.concatenate(x) for x in zip(digits.train, digits.held_out, strict=True))
    train_count = len(digits.train[0])
    indices = np.concatenate(
        [rng.integers(train_count, size=32_768), rng.integers(train_count, len(labels), size=4096)]
    )
    patches = sample_patches("china.jpg", 16, len(indices))
    offsets = rng.integers(9, size=(len(indices), 2))
    for patch, index, (row, column) in zip(patches, indices, offsets, strict=True):
        patch[row : row + 8, column : column + 8] += images[index].reshape(8, 8, 1)
    noise = 0.1 * rng.standard_normal(patches.shape, np.float32)
    return split_dataset(patches + noise - patches.mean((1, 2), keepdims=True), labels[indices])


def load_noisy_digits():
    rng, digits = np.random.default_rng(0), load_digits()
    images, labels = (
        np.concatenate([train] * 16 + [held_out] * 4)
        for train, held_out in zip(digits.train, digits.held_out, strict=True)
    )
    return split_dataset(rng.normal(images, 0.3).reshape(-1, 8, 8, 1), labels, 2048)


def load_raw_features(make_dataset, noise):
    """Generate a Friedman problem, whose feature scales run from 1 to 1,700."""
    inputs, targets = make_dataset(20_000, noise=noise, random_state=0)
    return split_dataset(inputs, targets[:, None])


def load_friedman():
    inputs, targets = datasets.make_friedman1(20_000, noise=1.0, random_state=0)
    return split_dataset(inputs, targets[:, None])


def load_raw_clusters():
    """Generate 8 classes in 24 features, with offsets and with scales from 1 to 100."""
    inputs, labels = datasets.make_classification(
        30_000, 24, n_informative=12, n_classes=8, shift=None, scale=None, random_state=0
    )
    return split_dataset(inputs, labels)


def load_ratings():
    """Sample noisy entries of a rank-8 matrix of 2,000 × 1,000, with long-tailed frequencies."""
    rng, count = np.random.default_rng(0), 300_000
    factors = [rng.normal(size=(size, 8)) / 8**0.25 for size in (2000, 1000)]
    frequencies = [1 / (20 + np.arange(len(factor))) for factor in factors]
    users, items = (rng.choice(len(f), count, p=f / f.sum()) for f in frequencies)
    ratings = np.sum(factors[0][users] * factors[1][items], 1) + rng.normal(0, 0.3, count)
    return split_dataset(np.stack([users, items], 1), ratings, 16_384)


def load_pixels():
    """The colors of a photograph, reduced to 64 × 64, as a function of the coordinates."""
    image = datasets.load_sample_image("flower.jpg")[21:405, 128:512]
    colors = image.reshape(64, 6, 64, 6, 3).mean((1, 3)).reshape(-1, 3) / 127.5 - 1
    coordinates = np.stack(np.meshgrid(*[np.linspace(-1, 1, 64)] * 2), -1).reshape(-1, 2)
    order = np.random.default_rng(0).permutation(len(colors))
    return split_dataset(coordinates[order], colors[order], 512)


def load_flow_samples():
    """Points on straight paths from noise to a digit, their times, and the paths' velocities."""
    rng, digits = np.random.default_rng(0), load_digits()
    parts = [rng.choice(digits.train[0], 128_000), rng.choice(digits.held_out[0], 4096)]
    images = 2 * np.concatenate(parts) - 1
    noise, times = rng.standard_normal(images.shape), rng.random((len(images), 1))
    angles = np.pi * times * 2 ** np.arange(4)
    inputs = [times * images + (1 - times) * noise, np.sin(angles), np.cos(angles)]
    return split_dataset(np.concatenate(inputs, 1), images - noise)


def load_episodes(length):
    """A pendulum's angle and speed at the start, and the exploration noise of each time step."""
    rng, count = np.random.default_rng(0), 16_384
    starts = rng.uniform((-np.pi, -1), (np.pi, 1), (count, 2))
    inputs = np.concatenate([starts, rng.standard_normal((count, length))], 1)
    return split_dataset(inputs, np.zeros(count), 256)


def load_digits_with_noise():
    """Each digit is repeated with other normal deviates, which a variational model samples with."""
    digits = load_digits()
    images = np.concatenate([digits.train[0]] * 50 + [digits.held_out[0]] * 8)
    noise = np.random.default_rng(0).standard_normal((len(images), 8))
    return split_dataset(np.concatenate([images, noise], 1), np.zeros(len(images)))


def load_particles():
    """The positions and charges of five particles in a plane, and the softened force on each."""
    particles = np.random.default_rng(0).standard_normal((30_000, 5, 3))
    offsets = particles[:, :, None, :2] - particles[:, None, :, :2]
    charges = particles[:, :, None, 2:] * particles[:, None, :, 2:]
    forces = charges * offsets / ((offsets**2).sum(-1, keepdims=True) + 0.25) ** 1.5
    return split_dataset(particles, forces.sum(2), 2048)
