"""Fixes the plain-text help of typer 0.20, the release that Flower pins."""

import sys
from typing import Any

from typer.core import TyperArgument, TyperCommand
from typer.utils import get_params_from_function


class PlainHelpCommand(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        declared = get_params_from_function(self.callback) if self.callback else {}
        for parameter in self.params:
            if isinstance(parameter, TyperArgument):  # with click 8.5, typer loses an argument's help text
                parameter.help = declared[str(parameter.name)].default.help
        return super().get_help(ctx).replace("\\[", "[")  # escaped for rich, which is not used here

    def format_arguments(self, ctx: Any, formatter: Any) -> None:
        """Omit click 8.5's list of the arguments, since typer prints its own."""

    def get_short_help_str(self, limit: int = 45) -> str:
        """Return the whole first sentence, ignoring `limit`. The list of commands wraps it."""
        return super().get_short_help_str(sys.maxsize)
