"""Progress bars on standard error, shown only on a terminal."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(description: str, *, show: bool = True) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share of the work that is done."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    hidden = not (show and (console.is_terminal or console.is_jupyter))
    with Progress(console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task(escape(description), total=1.0)
        yield lambda done: bar.update(task, completed=done)
