"""The command line. Commands import what they need when they run, so --help is quick."""

from fastforget.cli.commands import app

__all__ = ["app"]
