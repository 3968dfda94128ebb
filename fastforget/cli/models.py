"""Opens the model that a command names, and finds out how it wants its inputs."""

import importlib
import pickle
import runpy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fastforget.core.extras import extra
from fastforget.core.models import unwrap

_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_NESTS = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.")


@dataclass(frozen=True)
class Opened:
    model: nn.Module
    size: int | None = None  # None leaves images as they are
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    tokenizer: Any = None
    class_names: Sequence[str] | None = None


def import_object(spec: str) -> Any:
    """`module:name` or `file.py:name`. The module may lie in the current folder."""
    source, _, name = spec.rpartition(":")
    sys.path.insert(0, str(Path(source).parent if source.endswith(".py") else Path.cwd()))
    found = (
        runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    )
    if not callable(found.get(name)):
        raise ValueError(f"{source} has no function or class named {name!r}")
    return found[name]


def read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"no weights file at {path}")
    try:
        saved: Any = (
            safetensors.torch.load_file(path)
            if path.suffix.lower() == ".safetensors"
            else torch.load(path, map_location="cpu", weights_only=True)
        )
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} is not a plain state_dict, and loading it could run code; "
            "save it with torch.save(model.state_dict(), path)"
        ) from None
    except Exception as error:  # each format fails in its own way
        raise ValueError(f"{path} is damaged or is not a checkpoint ({error})") from None
    while isinstance(saved, Mapping) and (
        nest := next((k for k in _NESTS if isinstance(saved.get(k), Mapping)), None)
    ):
        saved = saved[nest]
    if (
        not isinstance(saved, Mapping)
        or not saved
        or not all(isinstance(x, Tensor) for x in saved.values())
    ):
        raise ValueError(f"{path} holds no state_dict, alone or under {', '.join(_NESTS)}")
    return dict(saved)


def _load_into(model: nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    wanted = model.state_dict()
    while weights.keys() != wanted.keys() and (
        prefix := next((p for p in _PREFIXES if all(key.startswith(p) for key in weights)), None)
    ):
        weights = {key.removeprefix(prefix): x for key, x in weights.items()}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(
            f"{path} does not fit the model: {' '.join(str(error).split()[5:])[:300]}"
        ) from None


def _head_size(weights: dict[str, Tensor] | None) -> dict[str, int]:
    """A fine-tuned checkpoint has its own number of classes."""
    heads = [
        x
        for key, x in (weights or {}).items()
        if x.dim() in (2, 4)
        and any(n in key.split(".")[-3:] for n in ("fc", "head", "heads", "classifier"))
    ]
    return {"num_classes": len(heads[-1])} if heads else {}


def _from_torchvision(name: str, weights: dict[str, Tensor] | None) -> Opened:
    models = extra("torchvision.models", "models")
    if weights is not None:
        return Opened(models.get_model(name, **_head_size(weights)), None, *_IMAGENET)
    default = models.get_model_weights(name).DEFAULT
    return Opened(
        models.get_model(name, weights=default), default.transforms().crop_size[0], *_IMAGENET
    )


def _from_timm(name: str, weights: dict[str, Tensor] | None) -> Opened:
    try:
        model = extra("timm", "models").create_model(
            name, pretrained=weights is None, **_head_size(weights)
        )
    except RuntimeError as error:
        raise ValueError(f"timm cannot open {name}: {error}") from None
    config = model.pretrained_cfg
    return Opened(model, config["input_size"][-1], config["mean"], config["std"])


def _from_hub(name: str) -> Opened:
    transformers = extra("transformers", "models")
    config = transformers.AutoConfig.from_pretrained(name)
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        sizes = dict(getattr(processor, "crop_size", None) or processor.size)
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        size = sizes.get("height") or sizes.get("shortest_edge")
        return Opened(model, size, processor.image_mean, processor.image_std, class_names=names)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return Opened(
        model, tokenizer=transformers.AutoTokenizer.from_pretrained(name), class_names=names
    )


def _open(spec: str, weights: dict[str, Tensor] | None) -> Opened:
    kind, colon, name = spec.partition(":")
    if colon and kind in ("torchvision", "timm"):
        return (_from_timm if kind == "timm" else _from_torchvision)(name, weights)
    if Path(spec).is_dir():
        is_timm = '"pretrained_cfg"' in (Path(spec) / "config.json").read_text()
        return _from_timm(f"local-dir:{spec}", weights) if is_timm else _from_hub(spec)
    if colon:
        return Opened(unwrap(import_object(spec)(), f"the result of {spec}"))
    if Path(spec).is_file():
        raise ValueError(
            f"{spec} is a file; name the architecture as MODEL, and pass the file as --weights"
        )
    if "/" in spec:
        return (
            _from_timm(f"hf-hub:{spec}", weights) if spec.startswith("timm/") else _from_hub(spec)
        )
    in_torchvision = spec in extra("torchvision.models", "models").list_models()
    return (_from_torchvision if in_torchvision else _from_timm)(spec, weights)


def _normalization(text: str) -> tuple[Sequence[float], Sequence[float]]:
    if text.lower() in ("none", "imagenet"):
        return _IMAGENET if text.lower() == "imagenet" else ((0.0,), (1.0,))
    try:
        mean, std = ([float(x) for x in part.split(",")] for part in text.split("/"))
    except ValueError:
        mean, std = [], []
    if not std or min(std) <= 0 or len(mean) != len(std):
        raise ValueError(f"--normalize must be none, imagenet or MEAN/STD, got {text!r}")
    return mean, std


def open_model(
    spec: str, weights: Path | None, device: str, size: int | None, normalize: str | None
) -> Opened:
    saved = None if weights is None else read_weights(weights)
    opened = _open(spec, saved)
    if saved is not None and weights is not None:
        _load_into(opened.model, saved, weights)
    try:
        opened.model.to(device).eval()
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"cannot use --device {device}: {str(error).splitlines()[0]}") from None
    mean, std = (opened.mean, opened.std) if normalize is None else _normalization(normalize)
    return replace(opened, size=size or opened.size, mean=mean, std=std)
