"""Parses the `normalize` setting, which users type and files store, into preprocessing operators."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.preprocessing import OPERATORS, Distortion, Operator, PerChannel, SignalFormat

CUSTOM_MODULE_SUFFIX = "+own module"  # ends a manifest's `normalization` if the user's module follows the operators
_ALIASES = {"none": "", "z-score": "zscore", "symmetric": "minmax:low=-1", "logmel": "mel{}+log"}
_STEP_SEPARATOR = re.compile(r"\+(?=[a-z])")  # not the sign of an exponent
_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}
# Per type of option: its parser, and the expected text for an error message.
_OPTION_PARSERS: dict[Any, tuple[Callable[[str], Any], str]] = {
    bool: (_BOOLEANS.__getitem__, "1, 0, true or false"),
    int: (int, "an integer"),
    float: (float, "a number"),
    str: (str, "text"),
    PerChannel: (lambda text: tuple(map(float, text.split("/"))), "a number, or one per channel as in 0.1/0.2"),
}


def canonicalize(normalize: str) -> str:
    """Return `normalize` in lower case and without spaces."""
    return normalize.lower().replace(" ", "")


@lru_cache(maxsize=64)
def parse_operators(normalize: str, signal: SignalFormat | None = None) -> tuple[Operator, ...]:
    """Return the operators of `normalize`, or raise InputError. They can run only if they are bound to a `signal`."""
    operators: list[Operator] = []
    for step in _split_steps(normalize):
        name, _, options = step.partition(":")
        if name not in OPERATORS:
            names = ", ".join(sorted({*OPERATORS, *_ALIASES} - {"z-score"}))
            raise InputError(
                f"{format_setting('normalize')} has no step {name!r}. Choose from {names}, and join steps with +."
            )
        option_types = OPERATORS[name].get_option_types()
        try:
            operator = OPERATORS[name](**_parse_options(options, option_types))
            operators.append(operator.bind(signal, operators[-1] if operators else None) if signal else operator)
        except (TypeError, ValueError) as error:  # TypeError if a required option is missing
            usage = f"{name}:{','.join(f'{key}=...' for key in option_types)}" if option_types else name
            raise InputError(
                f"{format_setting('normalize', step)} is not valid ({error}). Its form is {usage}."
            ) from error
    return tuple(operators)


def is_invariant(normalize: str, distortion: Distortion) -> bool:
    """Return whether the operators of `normalize` remove `distortion` from the signal."""
    for operator in parse_operators(canonicalize(normalize).removesuffix(canonicalize(CUSTOM_MODULE_SUFFIX))):
        distortion = operator.propagate_distortion(distortion)
    return distortion == Distortion.NONE


def select_channels(normalize: str, channel_indices: Sequence[int]) -> str:
    """Return `normalize` with each per-channel option reduced to the channels at `channel_indices`.

    The spelling is kept, since files are compared by it. `parse_operators` reports what is invalid.
    """

    def select_in_option(option: str, option_types: dict[str, Any]) -> str:
        key, _, text = option.partition("=")
        values = text.split("/")
        if option_types.get(key) != PerChannel or len(values) == 1 or max(channel_indices) >= len(values):
            return option
        return f"{key}={'/'.join(values[row] for row in channel_indices)}"

    def select_in_step(step: str) -> str:
        name, colon, options = step.partition(":")
        option_types = OPERATORS[name].get_option_types() if name in OPERATORS else {}
        return name + colon + ",".join(select_in_option(option, option_types) for option in options.split(","))

    return "+".join(map(select_in_step, _STEP_SEPARATOR.split(canonicalize(normalize))))


def _split_steps(normalize: str) -> list[str]:
    """Return the text of each step with its options, with aliases expanded."""
    steps: list[str] = []
    for step in _STEP_SEPARATOR.split(canonicalize(normalize)):
        name, colon, options = step.partition(":")
        steps += _STEP_SEPARATOR.split(_ALIASES[name].format(colon + options)) if name in _ALIASES else [step or "?"]
    return [step for step in steps if step]


def _parse_options(options: str, option_types: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for option in filter(None, options.split(",")):
        key, _, text = option.partition("=")
        if key not in option_types:
            raise ValueError(f"it has no option {key!r}")
        parse, expected = _OPTION_PARSERS[option_types[key]]
        try:
            values[key] = parse(text)
        except (KeyError, ValueError):
            raise ValueError(f"{key} must be {expected}, got {text!r}") from None
    return values
