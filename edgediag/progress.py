"""Progress on stderr: a bar for the current task, and a line per message. If not shown, messages are logged."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from edgediag.spec.text import escape_control_characters


class Reporter:
    def __init__(self, shown: bool) -> None:
        self._console = Console(file=sys.stderr, quiet=not shown, highlight=False)

    def print_message(self, text: str) -> None:
        if self._console.quiet:
            logging.getLogger("edgediag").info("%s", escape_control_characters(text))
        else:
            self._console.print(Text(escape_control_characters(text)), soft_wrap=True)

    @contextlib.contextmanager
    def show_progress(self, description: str, steps: int | None = None) -> Iterator[Callable[[], None]]:
        """Show a bar of `steps` steps inside the block, and yield the function that advances it by one."""
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        with Progress(
            *columns,
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=self._console.quiet or not self._console.is_terminal,
        ) as bar:
            task = bar.add_task(description, total=steps)
            yield lambda: bar.advance(task)
