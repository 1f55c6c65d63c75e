"""The workloads: a model, its data, its loss and the length of the baseline's run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from sklearn.datasets import make_friedman2, make_friedman3

from benchmarks.training_quality import datasets, other_families, ppo, small_models, transformers
from benchmarks.training_quality.small_models import MLP
from benchmarks.training_quality.transformers import MiniLMClassifier, RotaryGPT, TiedGPT


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    load_dataset: Callable[[], datasets.Dataset]
    batch_size: int
    step_count: int
    criterion: Callable = optax.softmax_cross_entropy_with_integer_labels
    # The number of runs in one `vmap` on an accelerator. From 72, tuning uses every seed.
    parallel_run_count: int = 72
    seed_count: int = 3
    is_held_out: bool = False  # Not run with `auto` until its recipe was frozen.

    def init_variables(self, seed, dataset):
        """Return the params, and the other collections, such as BatchNorm's statistics."""
        inputs = (dataset.train[0][: self.batch_size], *filter(None, [dataset.pretrained]))
        variables = self.model.init(jax.random.key(seed), *inputs)
        return variables.pop("params"), variables

    def compute_loss(self, params, variables, batch, dataset, is_training=True):
        """Return the loss and the new `variables`, which are mutable only in training."""
        inputs = (batch[0], *filter(None, [dataset.pretrained]))
        is_mixed_precision = isinstance(self.model, RotaryGPT | TiedGPT | MiniLMClassifier)
        with jax.default_matmul_precision(None if is_mixed_precision else "highest"):
            outputs, variables = self.model.apply(
                variables | {"params": params}, *inputs, mutable=[*variables] * is_training
            )
        return self.criterion(outputs.astype(jnp.float32), batch[1]).mean(), variables


Unsupervised = partial(Workload, criterion=lambda losses, _: losses)
Regression = partial(Workload, criterion=optax.squared_error)
load_source_code = partial(datasets.load_source_code, 128, 4096, 18_000_000, 131_072)
load_short_code = partial(datasets.load_source_code, 32, 512, 4_000_000, 32_768)
load_longer_code = partial(datasets.load_source_code, 64, 512, 4_000_000, 32_768)
load_two_layers = partial(datasets.load_package_descriptions, 2, 1024)
load_six_layers = partial(datasets.load_package_descriptions, 6, 4096)
MediumWorkload = partial(Workload, parallel_run_count=12)
LargeGPT = partial(
    MediumWorkload,
    load_dataset=load_source_code,
    batch_size=128,
    parallel_run_count=1,
    seed_count=1,
)

WORKLOADS = {
    "tiny GPT": MediumWorkload(RotaryGPT(2, 64, 2, 512), load_short_code, 16, 600),
    "tiny tied GPT": MediumWorkload(TiedGPT(3, 48, 2, 512), load_short_code, 16, 640),
    "character transformer": MediumWorkload(
        transformers.CharacterTransformer(), datasets.load_character_sequences, 16, 600
    ),
    "LoRA, 2 layers": MediumWorkload(MiniLMClassifier(8), load_two_layers, 16, 160),
    "fine-tuning, 2 layers": MediumWorkload(
        MiniLMClassifier(), load_two_layers, 16, 160, seed_count=1
    ),
    "image CNN": Workload(
        small_models.ImageCNN(), datasets.load_digits_on_photographs, 32, 600, parallel_run_count=24
    ),
    "sequence CNN": Workload(small_models.SequenceCNN(), datasets.load_mnist1d, 64, 1000),
    "MLP": Workload(MLP((256, 256, 10)), datasets.load_mnist1d, 64, 2000),
    "digit autoencoder": Regression(
        MLP((128, 8, 128, 64), nn.tanh), partial(datasets.load_digits, reconstruct=True), 64, 2000
    ),
    "matrix factorization": Regression(
        small_models.MatrixFactorization(), datasets.load_ratings, 512, 1500
    ),
    "raw regression A": Regression(
        MLP((64, 64, 1)), partial(datasets.load_raw_features, make_friedman2, 1.0), 128, 3000
    ),
    "raw regression B": Regression(
        MLP((96, 48, 1), nn.gelu),
        partial(datasets.load_raw_features, make_friedman3, 0.01),
        64,
        3000,
    ),
    "10,000-step MLP": Workload(MLP((32, 32, 10)), datasets.load_digits, 32, 10_000),
    "narrow GPT": MediumWorkload(RotaryGPT(4, 32, 2, 512), load_longer_code, 8, 1000),
    "denoising CNN": Regression(small_models.Denoiser(), datasets.load_noisy_patches, 16, 1000),
    "wide MLP": Workload(
        MLP((4096, 256, 10)), datasets.load_mnist1d, 256, 400, parallel_run_count=24
    ),
    "patch autoencoder": Regression(MLP((128, 16, 128, 108)), datasets.load_patches, 128, 1500),
    "character MLP": Workload(
        small_models.CharacterMLP(), datasets.load_character_contexts, 128, 1000
    ),
    "raw classification": Workload(
        MLP((128, 64, 8), nn.silu), datasets.load_raw_clusters, 64, 2000
    ),
    "SIREN": Regression(other_families.Siren(), datasets.load_pixels, 256, 800),
    "flow matching": Regression(
        MLP((128, 128, 64), nn.silu), datasets.load_flow_samples, 128, 1000
    ),
    "ViT": MediumWorkload(other_families.VisionTransformer(), datasets.load_noisy_digits, 32, 600),
    "LSTM": MediumWorkload(
        other_families.CharacterLSTM(), datasets.load_character_sequences, 8, 600
    ),
    "PPO": Unsupervised(
        ppo.PendulumPPO(), partial(datasets.load_episodes, ppo.EPISODE_LENGTH), 16, 1280
    ),
    "zero start": Workload(
        nn.Dense(10, kernel_init=nn.initializers.zeros), datasets.load_digits, 32, 5000
    ),
    "BatchNorm CNN": Workload(other_families.BatchNormCNN(), datasets.load_mnist1d, 32, 1000),
    "experts": Workload(
        other_families.ExpertMLP(), datasets.load_mnist1d, 64, 1000, is_held_out=True
    ),
    "variational autoencoder": Unsupervised(
        other_families.VariationalAutoencoder(),
        datasets.load_digits_with_noise,
        64,
        1000,
        is_held_out=True,
    ),
    "Mixer": MediumWorkload(
        other_families.Mixer(), datasets.load_noisy_digits, 32, 600, is_held_out=True
    ),
    "graph network": Regression(
        other_families.GraphNetwork(), datasets.load_particles, 16, 1000, is_held_out=True
    ),
    "two towers": Unsupervised(
        other_families.TwoTowers(), datasets.load_mnist1d, 64, 1000, is_held_out=True
    ),
    "gated convolutional LM": MediumWorkload(
        other_families.GatedConvolutionalLM(),
        datasets.load_character_sequences,
        8,
        600,
        is_held_out=True,
    ),
    "small GPT": MediumWorkload(RotaryGPT(2, 128, 4), load_source_code, 16, 600),
    "tied GPT": MediumWorkload(TiedGPT(4, 96, 3), load_source_code, 16, 800),
    # The rest need an accelerator.
    "LoRA": MediumWorkload(MiniLMClassifier(8), load_six_layers, 32, 300),
    "full fine-tuning": MediumWorkload(MiniLMClassifier(), load_six_layers, 32, 300),
    "5M GPT": LargeGPT(RotaryGPT(4, 256, 4), step_count=1000),
    "30M tied GPT": LargeGPT(TiedGPT(9, 512, 8), step_count=600, is_held_out=True),
    "100M GPT": LargeGPT(RotaryGPT(13, 768, 12), step_count=400, is_held_out=True),
}
