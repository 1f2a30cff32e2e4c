"""Validators, which convert arguments to Python values or raise `ValueError`."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

FORMAT_VERSION = 3


def build_argument_error(name: str, value: Any, expected: str) -> ValueError:
    return ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}")


def validate_number(
    name: str,
    value: Any,
    expected: str = "a finite number",
    predicate: Callable[[float], bool] = math.isfinite,
) -> float:
    """Returns a Python, NumPy or backend scalar as a finite float."""
    if isinstance(value, str | bytes | bool | np.bool_):
        raise build_argument_error(name, value, expected)
    try:
        result = float(value)
    except TypeError, ValueError, RuntimeError:
        raise build_argument_error(name, value, expected) from None
    if not (math.isfinite(result) and predicate(result)):
        raise build_argument_error(name, value, expected)
    return result


def validate_positive(name: str, value: Any) -> float:
    return validate_number(name, value, "a number above 0", lambda x: x > 0)


def validate_non_negative(name: str, value: Any) -> float:
    return validate_number(name, value, "a number, 0 or more", lambda x: x >= 0)


def validate_fraction(name: str, value: Any) -> float:
    return validate_number(name, value, "at least 0 and under 1", lambda x: 0 <= x < 1)


def validate_integer(name: str, value: Any, minimum: int = 1, hint: str = "") -> int:
    expected = f"an integer, {minimum} or more{hint}"
    validate_number(name, value, expected, lambda x: x >= minimum and x.is_integer())
    return int(value)


def validate_boolean(name: str, value: Any) -> bool:
    if np.ndim(value) or value not in (True, False):
        raise build_argument_error(name, value, "True or False")
    return bool(value)


def validate_string(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise build_argument_error(name, value, "a non-empty string")
    return value


def validate_choice[T](name: str, value: T, choices: tuple[T, ...]) -> T:
    if value not in choices:
        raise build_argument_error(name, value, f"one of {choices}")
    return value


def validate_optimizer_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Validates the base optimizer's arguments, which Keras stores unchecked."""
    validators: dict[str, Callable[[str, Any], Any]] = {
        "weight_decay": validate_non_negative,
        "clipnorm": validate_positive,
        "clipvalue": validate_positive,
        "global_clipnorm": validate_positive,
        "use_ema": validate_boolean,
        "ema_momentum": validate_non_negative,
        "ema_overwrite_frequency": validate_integer,
        "loss_scale_factor": validate_positive,
        "gradient_accumulation_steps": validate_integer,
    }
    return arguments | {
        name: validator(name, arguments[name])
        for name, validator in validators.items()
        if arguments.get(name) is not None
    }


def strip_format_version(config: dict[str, Any]) -> dict[str, Any]:
    """Returns `config` without `format_version`. Raises if that is too new."""
    config = dict(config)
    version = config.pop("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved with format_version={version}, and this "
            f"keras_taso reads up to {FORMAT_VERSION}. Upgrade keras_taso."
        )
    return config


def validate_keras_3_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise ValueError(
            "`model` must be a Keras 3 model. If it comes from Keras 2, build it "
            "with `import keras` instead of `tf_keras`, and unset "
            f"TF_USE_LEGACY_KERAS. Received: model={model!r}"
        )
