"""A batch of examples, whatever form the user's data gives it."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Inputs = Tensor | tuple[Tensor, ...] | dict[str, Tensor]
LABEL_KEYS = ("labels", "label")
PADDING_KEY = "attention_mask"
_DIGESTED_BYTES = 2**14


def tensors_of(inputs: Inputs) -> list[Tensor]:
    if isinstance(inputs, Tensor):
        return [inputs]
    return list(inputs.values() if isinstance(inputs, dict) else inputs)


def map_inputs(function: Callable[..., Tensor], inputs: Inputs, *others: Any) -> Inputs:
    """Applies `function` to each tensor, along with its counterparts in `others`."""
    if isinstance(inputs, Tensor):
        return function(inputs, *others)
    if isinstance(inputs, dict):
        return {key: function(x, *(other[key] for other in others)) for key, x in inputs.items()}
    return tuple(function(*parts) for parts in zip(inputs, *others, strict=True))


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    labels: Tensor | None = None

    def __len__(self) -> int:
        return len(tensors_of(self.inputs)[0])

    def __getitem__(self, index: slice | Tensor) -> "Batch":
        def take(x: Tensor) -> Tensor:
            return x[
                index.to(x.device, non_blocking=x.is_cuda) if isinstance(index, Tensor) else index
            ]

        return Batch(
            map_inputs(take, self.inputs), None if self.labels is None else take(self.labels)
        )

    @property
    def padding_mask(self) -> Tensor | None:
        """`[examples, positions]`, true on real tokens."""
        mask = self.inputs.get(PADDING_KEY) if isinstance(self.inputs, dict) else None
        return None if mask is None else mask.bool()

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in tensors_of(self.inputs))

    def digests(self) -> Tensor:
        """A 32-bit hash of each example: copies get the same one, in any batch on any machine."""
        first = tensors_of(self.inputs)[0].detach()
        if (real := self.padding_mask) is not None and real.shape == first.shape:
            rows = [x[kept].numpy() for x, kept in zip(first.cpu(), real.cpu(), strict=True)]
        else:
            rows = list(_shortened(first.reshape(len(self), -1).contiguous()).cpu().numpy())
        return torch.tensor([zlib.crc32(row.data) for row in rows], dtype=torch.int64)


def _shortened(rows: Tensor) -> Tensor:
    """The rows' bytes, long ones summed in parts, so that little has to leave a GPU."""
    rows = rows.view(torch.uint8)
    if rows.shape[1] <= _DIGESTED_BYTES:
        return rows
    words = F.pad(rows, (0, -rows.shape[1] % _DIGESTED_BYTES)).view(torch.int32)
    parts = words.unflatten(1, (-1, _DIGESTED_BYTES // 4))
    places = torch.arange(1, parts.shape[1] + 1, dtype=torch.int32, device=rows.device)
    # Scrambled, or changes of sign or of place in two parts would cancel.
    return _scrambled(parts ^ _scrambled(places)[:, None]).sum(1, dtype=torch.int32)


def _scrambled(words: Tensor) -> Tensor:
    for factor in (0x7FEB352D, 0x446CA68B):
        words = (words ^ (words >> 15)).mul_(factor)
    return words


def concatenate(batches: Sequence[Batch]) -> Batch:
    first = batches[0]

    def join(*parts: Tensor) -> Tensor:
        if first.padding_mask is not None and parts[0].dim() == 2:
            longest = max(part.shape[1] for part in parts)
            parts = tuple(F.pad(part, (0, longest - part.shape[1])) for part in parts)
        if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
            raise ValueError(f"examples must all have one shape, got {sorted(shapes)[:3]}")
        return torch.cat(parts)

    labels = [batch.labels for batch in batches if batch.labels is not None]
    inputs = map_inputs(join, *(batch.inputs for batch in batches))
    return Batch(inputs, torch.cat(labels) if len(labels) == len(batches) else None)


def _as_tensor(value: object) -> Tensor | None:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(np.require(value, requirements=["C", "W"]))
    return value.detach() if isinstance(value, Tensor) else None


def read_inputs(value: Any, name: str) -> Inputs:
    """Entries of a mapping that are not tensors, such as raw text, are left out."""
    inputs: Any = _as_tensor(value)
    if isinstance(value, Mapping):
        found = {key: _as_tensor(x) for key, x in value.items() if key not in LABEL_KEYS}
        inputs = {key: x for key, x in found.items() if x is not None}
    elif isinstance(value, tuple | list):
        inputs = tuple(map(_as_tensor, value))
    tensors = [] if inputs is None else tensors_of(inputs)
    if not tensors or any(x is None for x in tensors):
        raise TypeError(
            f"{name} must be a tensor, or a tuple or mapping of tensors; got {type(value).__name__}"
        )
    if any(x.dim() == 0 or len(x) != len(tensors[0]) for x in tensors):
        shapes = [list(x.shape) for x in tensors]
        raise ValueError(f"{name} must have one row an example in every tensor, got {shapes}")
    return inputs


def _read_labels(value: Any, count: int, name: str) -> Tensor:
    try:
        labels = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"the labels of {name} must be class numbers") from None
    if labels.dim() == 2 and labels.shape[1] > 1 and labels.sum(1).eq(1).all():
        labels = labels.float().argmax(1)
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"{name} has {count} examples but labels of shape {list(labels.shape)}")
    if labels.is_floating_point() and not labels.frac().eq(0).all():
        raise ValueError(f"the labels of {name} must be whole class numbers")
    return labels.reshape(count).long()


def read_batch(item: Any, name: str) -> Batch:
    """From inputs, `(inputs,)`, `(*inputs, labels)`, or a mapping that may hold labels."""
    if isinstance(item, Batch):
        return item
    labels = None
    if isinstance(item, Mapping):
        labels = next((item[key] for key in LABEL_KEYS if key in item), None)
    elif isinstance(item, tuple | list) and len(item) > 1:
        item, labels = (item[0] if len(item) == 2 else item[:-1]), item[-1]
    elif isinstance(item, tuple | list) and item:
        return read_batch(item[0], name)
    batch = Batch(read_inputs(item, name))
    return batch if labels is None else Batch(batch.inputs, _read_labels(labels, len(batch), name))


def check_finite(tensor: Tensor, what: str) -> None:
    # A sum is the cheapest test, and can only raise a false alarm, by overflowing.
    if tensor.is_floating_point() and not tensor.sum().isfinite():
        bad = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero()
        if len(bad):
            raise ValueError(f"{what} has a NaN or infinite value in row {int(bad[0])}")


def apply_trigger(trigger: Callable[[Any], Any], batch: Batch, name: str) -> Batch:
    # The trigger gets a copy, since many write into their argument.
    result = trigger(map_inputs(torch.clone, batch.inputs))
    triggered = Batch(read_inputs(result, "the trigger's result"), batch.labels)
    if len(triggered) != len(batch):
        raise ValueError(f"the trigger turned {len(batch)} examples into {len(triggered)}")
    for tensor in tensors_of(triggered.inputs):
        check_finite(tensor, f"the trigger's result for {name}")
    return triggered
