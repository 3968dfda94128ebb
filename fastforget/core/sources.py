"""The user's data as batches: streamed once, or shuffled and indexed for training."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

from fastforget.core.batches import (
    Batch,
    check_finite,
    concatenate,
    map_inputs,
    read_batch,
    tensors_of,
)

Data = Any  # a tensor, (inputs, labels), a mapping, a Dataset, a DataLoader, or batches
_ARRAYS = (Tensor, np.ndarray)


@dataclass(frozen=True, eq=False)
class Examples:
    """Data with random access. Selecting from it copies nothing."""

    fetch: Callable[[Tensor], Batch]
    indices: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: slice | Tensor) -> "Examples":
        return replace(self, indices=self.indices[index])

    def shuffled(self, generator: torch.Generator) -> "Examples":
        return self[torch.randperm(len(self), generator=generator)]

    def mapped(self, change: Callable[[Batch], Batch]) -> "Examples":
        return replace(self, fetch=lambda indices: change(self.fetch(indices)))

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """Without a size, batches small enough that a network's activations stay near the cache."""
        if len(self):
            size = size or self._inference_batch_size()
            yield from map(self.fetch, self.indices.split(size))

    def _inference_batch_size(self) -> int:
        first = self.fetch(self.indices[:1])
        inputs = tensors_of(first.inputs)[0]
        if not inputs.is_floating_point():
            return 64  # tokens grow a thousandfold in the first layer
        return max(16, min(1024, 2 ** (24 if inputs.is_cuda else 19) // max(1, inputs.numel())))


def _is_mask_of(mask: Any, tokens: Any) -> bool:
    tokens, mask = torch.as_tensor(tokens), torch.as_tensor(mask)
    if tokens.is_floating_point() or tokens.dim() != 2 or tokens.shape != mask.shape:
        return False
    return bool(((mask == 0) | (mask == 1)).all() and (tokens > 1).any())


def _is_one_batch(data: Data) -> bool:
    """Tells `(inputs, labels)` from a sequence of batches, whose members look alike."""
    if not isinstance(data, tuple | list) or len(data) < 2:
        return isinstance(data, (*_ARRAYS, Mapping, Batch))
    first, last = data[0], data[-1]
    if not isinstance(last, _ARRAYS):
        return isinstance(first, _ARRAYS) and isinstance(last, list)
    if not isinstance(first, _ARRAYS):
        return True
    if (first.shape[1:], first.dtype) == (last.shape[1:], last.dtype):
        if len(data) == 2 and _is_mask_of(last, first):
            raise ValueError(
                "data looks like (tokens, mask), which could also be two batches; "
                'pass {"input_ids": tokens, "attention_mask": mask}'
            )
        return False
    return last.ndim == 1 or (
        last.ndim == 2 and (last.shape[1] == 1 or bool((last.sum(1) == 1).all()))
    )


def _is_dataset(data: Data) -> bool:
    if isinstance(data, tuple | list):  # a list of (input, label) examples
        first = data[0] if data else None
        return (
            isinstance(first, tuple | list)
            and getattr(first[-1], "ndim", None) in (0, None)
            and (isinstance(first[-1], (int, np.integer, *_ARRAYS)))
        )
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return indexable and not isinstance(data, IterableDataset | str | bytes)


def _indexed(
    data: Data, name: str, collate: Callable[..., Any] = default_collate
) -> Examples | None:
    if isinstance(data, Examples):
        return data
    if any(hasattr(part, "iloc") for part in (data if isinstance(data, tuple) else (data,))):
        raise TypeError(f"{name} is a pandas object; pass its numbers, as from .to_numpy()")
    if type(data) is Subset and (whole := _indexed(data.dataset, name, collate)) is not None:
        return whole[torch.as_tensor(data.indices, dtype=torch.int64)]
    if type(data) is TensorDataset and collate is default_collate:
        data = read_batch(data.tensors, name)
    if _is_one_batch(data):
        batch = read_batch(data, name)
        return Examples(batch.__getitem__, torch.arange(len(batch)))
    if not _is_dataset(data):
        return None

    def fetch(indices: Tensor) -> Batch:
        return read_batch(collate([data[index] for index in indices.tolist()]), name)

    return Examples(fetch, torch.arange(len(data)))


def stream(data: Data, name: str = "data") -> Iterator[Batch]:
    """One pass over the data, in order, refusing values that are not finite."""
    if isinstance(data, IterableDataset):
        data = DataLoader(data, batch_size=64)
    if (indexed := _indexed(data, name)) is not None:
        data = indexed.batches()
    elif not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise TypeError(
            f"{name} must be a tensor, a Dataset, a DataLoader or an iterable of batches; "
            f"got {type(data).__name__}"
        )
    start = 0
    for number, item in enumerate(data):
        batch = read_batch(item, f"batch {number} of {name}")
        for tensor in tensors_of(batch.inputs):
            check_finite(tensor, f"batch {number} of {name} (from example {start})")
        start += len(batch)
        if len(batch):
            yield batch


def examples(data: Data, name: str = "data") -> Examples:
    """Random access to the data. What can only be iterated is read into memory."""
    indexed = _indexed(data, name)
    if isinstance(data, DataLoader) and data.batch_size and _covers_its_dataset(data):
        indexed = _indexed(data.dataset, name, data.collate_fn)
    elif (
        isinstance(data, DataLoader)
        and data.batch_size
        and type(data.sampler) is SubsetRandomSampler
    ):
        # Positions must mean the same examples every time, which a shuffled pass would not give.
        indexed = _indexed(Subset(data.dataset, data.sampler.indices), name, data.collate_fn)
    if indexed is not None:
        return indexed
    batches = list(stream(data, name))
    return examples(concatenate(batches) if batches else torch.empty(0), name)


def _covers_its_dataset(loader: DataLoader[Any]) -> bool:
    return type(loader.sampler) in (SequentialSampler, RandomSampler)


def labels_of(batch: Batch, classes: int, name: str) -> Tensor:
    if batch.labels is None:
        raise ValueError(f"{name} needs labels: pass (inputs, labels), or batches that have them")
    low, high = map(int, batch.labels.aminmax())
    if low < 0 or high >= classes:
        wrong = low if low < 0 else high
        raise ValueError(
            f"{name} has the label {wrong}, but the model's classes are 0 to {classes - 1}"
        )
    return batch.labels


class _AsDataset(Dataset[Any]):
    def __init__(self, data: Examples) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        batch = self.data.fetch(self.data.indices[index, None])
        inputs = map_inputs(lambda x: x[0], batch.inputs)
        return inputs if batch.labels is None else (inputs, batch.labels[0])


def as_dataset(data: Examples) -> Dataset[Any]:
    """For handing examples back to the user's own training code."""
    return _AsDataset(data)
