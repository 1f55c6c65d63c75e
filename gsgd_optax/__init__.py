"""Generalized SGD, W ← W − α·w⊙m + β·(W − W_prev), as composable optax transformations."""

from gsgd_optax import extend, momentum, plot, policies, problems, pytorch
from gsgd_optax.matrix.describe import describe_params
from gsgd_optax.matrix.roles import ParamRole
from gsgd_optax.matrix.tracing import trace_roles
from gsgd_optax.precision.master_weights import MasterWeightsState, master_weights
from gsgd_optax.precision.storage import unpack
from gsgd_optax.presets.adam import (
    adabelief,
    adam,
    adamax,
    adamw,
    amsgrad,
    nadam,
    nadamw,
    radam,
    yogi,
)
from gsgd_optax.presets.auto import auto
from gsgd_optax.presets.classic import gsgd, nesterov, polyak_heavy_ball, sgd, triple_momentum
from gsgd_optax.presets.full_batch import auto_full_batch
from gsgd_optax.presets.layerwise import adafactor, lamb, lars
from gsgd_optax.presets.matrix import muon, soap
from gsgd_optax.presets.mixed_momentum import ademamix, lion
from gsgd_optax.presets.rms import adadelta, adagrad, rmsprop
from gsgd_optax.presets.schedule_free import schedule_free_adamw, schedule_free_sgd
from gsgd_optax.presets.shampoo import shampoo
from gsgd_optax.stages.balance import balance_rows, balanced_correction
from gsgd_optax.stages.correction import (
    adadelta_correction,
    rectified_correction,
    variance_correction,
)
from gsgd_optax.stages.custom import first_moment, preconditioner, second_moment
from gsgd_optax.stages.direction import map_direction
from gsgd_optax.stages.eigenbasis import eigenbasis
from gsgd_optax.stages.factored_moment import factored_second_moment
from gsgd_optax.stages.first_moment import (
    cautious,
    ema_first_moment,
    momentum_buffer,
    nesterov_first_moment,
)
from gsgd_optax.stages.gradient_scale import rescale_gradient
from gsgd_optax.stages.heavy_ball import heavy_ball
from gsgd_optax.stages.leaf_scaling import clip_direction_rms, scale_by_param_rms, trust_ratio
from gsgd_optax.stages.learning_rate import combine_moments, lr_schedule
from gsgd_optax.stages.mixed_moment import ademamix_first_moment, lion_first_moment
from gsgd_optax.stages.orthogonalization import normalize_rows, orthogonalize
from gsgd_optax.stages.quasi_newton import quasi_newton
from gsgd_optax.stages.regularization import (
    ascend,
    coupled_weight_decay,
    decoupled_weight_decay,
    proximal,
)
from gsgd_optax.stages.relative_step import quadratic_weight_decay, scale_by_initial_rms
from gsgd_optax.stages.rules import MomentumRule, Policy
from gsgd_optax.stages.schedule_free import schedule_free_average
from gsgd_optax.stages.second_moment import (
    adadelta_second_moment,
    belief_second_moment,
    centered_second_moment,
    ema_second_moment,
    infinity_second_moment,
    max_second_moment,
    sum_second_moment,
    yogi_second_moment,
)
from gsgd_optax.stages.shampoo import shampoo_direction
from gsgd_optax.state_import import import_state
from gsgd_optax.training.fit import fit
from gsgd_optax.training.load_params import load_params
from gsgd_optax.training.result import DivergenceError, FitResult
from gsgd_optax.training.sweep import SweepResult, sweep
from gsgd_optax.wrappers.accessors import diagnostics, eval_params, lookahead_params
from gsgd_optax.wrappers.averaging import average_params
from gsgd_optax.wrappers.convergence import compute_projected_gradient_norm
from gsgd_optax.wrappers.lookahead import at_lookahead, nesterov_lookahead

__all__ = [
    "DivergenceError",
    "FitResult",
    "MasterWeightsState",
    "MomentumRule",
    "ParamRole",
    "Policy",
    "SweepResult",
    "adabelief",
    "adadelta",
    "adadelta_correction",
    "adadelta_second_moment",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "ademamix",
    "ademamix_first_moment",
    "amsgrad",
    "ascend",
    "at_lookahead",
    "auto",
    "auto_full_batch",
    "average_params",
    "balance_rows",
    "balanced_correction",
    "belief_second_moment",
    "cautious",
    "centered_second_moment",
    "clip_direction_rms",
    "combine_moments",
    "compute_projected_gradient_norm",
    "coupled_weight_decay",
    "decoupled_weight_decay",
    "describe_params",
    "diagnostics",
    "eigenbasis",
    "ema_first_moment",
    "ema_second_moment",
    "eval_params",
    "extend",
    "factored_second_moment",
    "first_moment",
    "fit",
    "gsgd",
    "heavy_ball",
    "import_state",
    "infinity_second_moment",
    "lamb",
    "lars",
    "lion",
    "lion_first_moment",
    "load_params",
    "lookahead_params",
    "lr_schedule",
    "map_direction",
    "master_weights",
    "max_second_moment",
    "momentum",
    "momentum_buffer",
    "muon",
    "nadam",
    "nadamw",
    "nesterov",
    "nesterov_first_moment",
    "nesterov_lookahead",
    "normalize_rows",
    "orthogonalize",
    "plot",
    "policies",
    "polyak_heavy_ball",
    "preconditioner",
    "problems",
    "proximal",
    "pytorch",
    "quadratic_weight_decay",
    "quasi_newton",
    "radam",
    "rectified_correction",
    "rescale_gradient",
    "rmsprop",
    "scale_by_initial_rms",
    "scale_by_param_rms",
    "schedule_free_adamw",
    "schedule_free_average",
    "schedule_free_sgd",
    "second_moment",
    "sgd",
    "shampoo",
    "shampoo_direction",
    "soap",
    "sum_second_moment",
    "sweep",
    "trace_roles",
    "triple_momentum",
    "trust_ratio",
    "unpack",
    "variance_correction",
    "yogi",
    "yogi_second_moment",
]
