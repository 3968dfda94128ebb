"""Unlearning on Flower's Message API. The adapters only carry requests and summaries."""

from fastforget.core.extras import extra

extra("flwr", "flower")

from fastforget.flower.client import add_handlers, retained  # noqa: E402
from fastforget.flower.grid import FlowerClients  # noqa: E402
from fastforget.flower.strategy import Unlearning  # noqa: E402

__all__ = ["FlowerClients", "Unlearning", "add_handlers", "retained"]
