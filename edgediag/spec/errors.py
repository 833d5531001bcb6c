"""The exceptions, and how a message formats a setting. The command line gives each error an exit status."""

import contextlib
from collections.abc import Callable, Iterator

SettingFormatter = Callable[[str, object], str]


class InputError(ValueError):
    """The input is wrong (exit status 2). The message names the cause and the fix."""


class GuardError(RuntimeError):
    """No student meets the guards or the budget (exit status 3). The message gives the nearest result."""


class UnsupportedError(InputError):
    """The model has an operator that the chosen backend lacks."""


class DeviceError(RuntimeError):
    """The device or its driver failed while it ran a model (exit status 1). The input is valid."""


def _format_as_keyword(name: str, value: object) -> str:
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


_formatters: list[SettingFormatter] = [_format_as_keyword]


def format_setting(name: str, value: object = None) -> str:
    """Return the setting `name`, with `value` if given, in the caller's syntax: by default, as a keyword argument."""
    return _formatters[-1](name, value)


@contextlib.contextmanager
def use_setting_formatter(formatter: SettingFormatter) -> Iterator[None]:
    """Format settings with `formatter` inside the block, for a front end such as the command line."""
    _formatters.append(formatter)
    try:
        yield
    finally:
        _formatters.pop()
