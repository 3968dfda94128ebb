"""Requests and summaries as JSON and safetensors. Nothing received is unpickled or evaluated."""

import dataclasses
import importlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor

from fastforget.core.edited import Attachment
from fastforget.storage import EDITS

KEY = "fastforget"
HELLO, ANSWER = "fastforget_hello", "fastforget_answer"  # the actions of our query messages
CLIENTS_OWN = "the client's own"  # stands for a trigger that is not one of ff.triggers


def is_ours(value: object) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return dataclasses.is_dataclass(kind) and kind.__module__.startswith("fastforget.")


def flatten(value: Any, tensors: dict[str, Tensor]) -> Any:
    """A JSON value, in which tensors are names of entries added to `tensors`."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value.detach().cpu().contiguous().clone()
        return {"tensor": name}
    if isinstance(value, Attachment):
        return {
            "edit": type(value).__name__,
            "of": flatten(dict(value.named_buffers()) | value.settings, tensors),
        }
    if is_ours(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {
            "class": [type(value).__module__, type(value).__name__],
            "of": flatten(fields, tensors),
        }
    if isinstance(value, Mapping):
        return {"items": [[key, flatten(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple | range):
        items = [flatten(item, tensors) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"a {type(value).__name__} cannot be sent to clients")


def unflatten(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    match tree:
        case {"tensor": name}:
            return tensors[name]
        case {"edit": name, "of": fields}:
            return EDITS[name](**unflatten(fields, tensors))
        case {"class": [module, name], "of": fields}:
            kind = (
                getattr(importlib.import_module(module), name)
                if module.startswith("fastforget.")
                else None
            )
            if not (isinstance(kind, type) and is_ours(kind)):
                raise ValueError(f"refusing to build {module}.{name} from a message")
            return kind(**unflatten(fields, tensors))
        case {"items": items}:
            return {key: unflatten(item, tensors) for key, item in items}
        case {"tuple": items}:
            return tuple(unflatten(item, tensors) for item in items)
        case list():
            return [unflatten(item, tensors) for item in tree]
    return tree


def _array(content: bytes) -> Array:
    return Array(np.frombuffer(content, np.uint8))


def pack_tensors(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    """As bytes, since an ArrayRecord has no bfloat16."""
    own = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
    return ArrayRecord({"tensors": _array(safetensors.torch.save(own))})


def unpack_tensors(record: Any) -> dict[str, Tensor]:
    return safetensors.torch.load(record["tensors"].numpy().tobytes())


def pack(value: Any) -> ArrayRecord:
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(flatten(value, tensors))
    record = pack_tensors(tensors)
    record["tree"] = _array(tree.encode())
    return record


def unpack(record: Any, device: torch.device | str = "cpu") -> Any:
    tensors = {key: tensor.to(device) for key, tensor in unpack_tensors(record).items()}
    return unflatten(json.loads(record["tree"].numpy().tobytes()), tensors)
