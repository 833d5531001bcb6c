"""Lets commands share a set of options, declared once as the fields of a dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def with_option_sets(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate `command`, so that typer sees the fields of each dataclass parameter as options.

    `command` still receives each dataclass as one instance.
    """
    parameters = inspect.signature(command).parameters
    option_sets: dict[str, Any] = {
        name: declared.annotation
        for name, declared in parameters.items()
        if dataclasses.is_dataclass(declared.annotation)
    }
    fields = {name: inspect.signature(option_set).parameters for name, option_set in option_sets.items()}

    @functools.wraps(command)
    def call_command(**arguments: Any) -> None:
        instances = {
            name: option_sets[name](**{key: arguments.pop(key) for key in keys}) for name, keys in fields.items()
        }
        command(**arguments, **instances)

    flat_parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, declared in parameters.items()
        for parameter in (fields[name].values() if name in fields else [declared])
    ]
    call_command.__signature__ = inspect.Signature(flat_parameters)  # type: ignore[attr-defined]
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    return call_command
