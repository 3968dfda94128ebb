"""A model's weights apart from any edits attached to it, and their digests."""

import hashlib

import torch
from torch import Tensor, nn

from fastforget.core.edited import edits_of, without_edits
from fastforget.core.models import unwrap


def plain_weights(model: nn.Module) -> dict[str, Tensor]:
    """Under the names that the plain architecture gives them. They are not copies."""
    model = without_edits(model, share_weights=True) if edits_of(model) else unwrap(model)
    return {name: x for name, x in model.state_dict().items() if isinstance(x, Tensor)}


def digest(tensor: Tensor) -> str:
    hasher = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    hasher.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:32]


def digests(model: nn.Module) -> dict[str, str]:
    return {name: digest(tensor) for name, tensor in plain_weights(model).items()}
