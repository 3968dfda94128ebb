"""A model's weights apart from any edits attached to it, and their digests."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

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
    # In parts, so that reordering channels-last weights happens in the cache.
    for part in torch.atleast_1d(tensor.detach().cpu()).chunk(1 + tensor.nbytes // 2**19):
        hasher.update(part.contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:32]


def digests(model: nn.Module) -> dict[str, str]:
    found: dict[str, str] = {}
    weights, threads = list(plain_weights(model).items()), torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:  # hashing releases the GIL
        for start in range(0, len(weights), 2 * threads):
            names, tensors = zip(*weights[start : start + 2 * threads], strict=True)
            # Copied here, on the caller's stream, and only a few at a time.
            found |= zip(names, pool.map(digest, [x.cpu() for x in tensors]), strict=True)
    return found
