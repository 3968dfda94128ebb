"""Text for terminals."""

import io
from typing import Any


def printable(text: str) -> str:
    """Control characters in a user's text would be commands to a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def plain_text(renderable: Any, width: int = 110) -> str:
    from rich.console import Console

    text = io.StringIO()
    Console(file=text, width=width, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def format_fact(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(format_fact, value))
    return f"{value:.3g}" if isinstance(value, float) else str(value)
