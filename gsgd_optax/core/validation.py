"""Checks on hyperparameters, made when an optimizer is built."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeAlias, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
import optax

Scalar = Any  # A Python number, or a scalar array that may be traced.
ScalarOrSchedule = Any  # ... or a function from the step k to one.
Transformation: TypeAlias = optax.GradientTransformationExtraArgs

P = ParamSpec("P")
R = TypeVar("R")
_STATIC_NAMES = (
    "mask",
    "weight_decay_mask",
    "policy",
    "roles",
    "mu_dtype",
    "state_dtype",
    "residual_bits",
)


@dataclass(frozen=True)
class Range:
    """A check that an argument is a scalar or a schedule and, if a plain number, in range."""

    low: float
    high: float = math.inf
    low_open: bool = False
    high_open: bool = True

    def __str__(self) -> str:
        return f"{'[('[self.low_open]}{self.low:g}, {self.high:g}{'])'[self.high_open]}"

    def __call__(self, **arguments: ScalarOrSchedule) -> None:
        for name, value in arguments.items():
            if callable(value):
                check_signature(name, value, "k")
            else:
                self.constant(**{name: value})

    def optional(self, **arguments: ScalarOrSchedule | None) -> None:
        self(**{name: x for name, x in arguments.items() if x is not None})

    def constant(self, **arguments: Scalar) -> None:
        for name, value in arguments.items():
            if isinstance(value, numbers.Real):
                number = float(value)
                above = number > self.low if self.low_open else number >= self.low
                below = number < self.high if self.high_open else number <= self.high
                if not (above and below):
                    raise ValueError(f"{name} must be in {self}, got {value}")
            elif not isinstance(value, jax.Array | np.ndarray) or value.ndim:
                raise TypeError(f"{name} must be one number in {self}, got {value!r}")
            elif jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < 4:
                raise ValueError(
                    f"{name} arrived as {value.dtype}, which is too coarse for a hyperparameter "
                    "(0.999 rounds to 1). Pass float32; with optax.inject_hyperparams, set "
                    "hyperparam_dtype=jnp.float32."
                )


check_decay = Range(0, 1)
check_fraction = Range(0, 1, high_open=False)
check_nonnegative = Range(0)
check_positive = Range(0, low_open=True)


def check_count(minimum: int = 1, /, **arguments: Any) -> None:
    """Raise unless each argument is an integer of at least `minimum`."""
    for name, value in arguments.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer of at least {minimum}, got {value!r}")
        if int(value) < minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {value}")


def check_signature(name: str, function: Callable[..., Any], *arguments: str) -> None:
    """Raise unless `function` can be called with these positional `arguments`."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise TypeError(
            f"{name} must take ({', '.join(arguments)}), got {function!r}. If it is a factory, "
            "call it first."
        ) from None


def is_zero(value: ScalarOrSchedule) -> bool:
    """Whether a hyperparameter is known, before tracing, to be 0 at every step."""
    return isinstance(value, numbers.Real) and value == 0


def as_optimizer(tx: Any, name: str = "optimizer") -> optax.GradientTransformationExtraArgs:
    """Any optax transform, as one that takes extra arguments."""
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(f"{name} must be an optax transform, such as gx.adam(1e-3), got {tx!r}")
    if isinstance(tx, optax.MultiSteps):  # It takes them, though its type does not say so.
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    return optax.with_extra_args_support(tx)


@dataclass(frozen=True)
class _Static:
    value: Any


@overload
def injectable(factory: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def injectable(*, static: Sequence[str]) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def injectable(factory: Any = None, /, *, static: Sequence[str] = ()) -> Any:
    """Decorate an optimizer's factory, so that `optax.inject_hyperparams` needs no `static_args`.

    optax traces every number and calls every callable as a schedule. It passes on unchanged the
    arguments declared with `@injectable(static=[...])`, and those named `mask`, `policy`, `roles`,
    `weight_decay_mask`, `mu_dtype`, `state_dtype` and `residual_bits`.
    """
    if factory is None:
        return functools.partial(injectable, static=static)
    parameters = inspect.signature(factory).parameters
    if not parameters.keys() >= set(static):
        raise ValueError(f"static must be a list of names from {list(parameters)}, got {static!r}")

    class BoxingSignature(inspect.Signature):  # optax reads the arguments through `bind`.
        def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
            bound = super().bind(*args, **kwargs)
            bound.apply_defaults()
            for name in bound.arguments.keys() & {*static, *_STATIC_NAMES}:
                bound.arguments[name] = _Static(bound.arguments[name])
            return bound

    @functools.wraps(factory)
    def call_unboxed(*args: Any, **kwargs: Any) -> Any:
        unboxed = {k: v.value if isinstance(v, _Static) else v for k, v in kwargs.items()}
        return factory(*args, **unboxed)

    call_unboxed.__signature__ = BoxingSignature.from_callable(factory)  # type: ignore[attr-defined]
    return call_unboxed
