"""Progress bars on standard error, shown only on a terminal."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

_SHOWN: ContextVar[Any] = ContextVar("progress", default=None)


@contextlib.contextmanager
def progress_bar(description: str, *, show: bool = True) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share of the work done; until then the bar pulses."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    if not (show and (console.is_terminal or console.is_jupyter)):
        yield lambda done: None
        return
    with contextlib.ExitStack() as stack:
        if (bar := _SHOWN.get()) is None:  # a bar inside another joins its display
            bar = stack.enter_context(Progress(console=console, transient=True))
            stack.callback(_SHOWN.reset, _SHOWN.set(bar))
        task = bar.add_task(escape(description), total=None)
        stack.callback(bar.remove_task, task)
        yield lambda done: bar.update(task, completed=done, total=1.0)
