"""Optional dependencies."""

import importlib
from typing import Any


def extra(module: str, name: str) -> Any:
    """Imports a module that the extra `name` installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this needs {error.name}, which fastforget's extra '{name}' installs: "
            f'pip install ".[{name}]" in the checkout'
        ) from None
