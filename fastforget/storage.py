"""The saved form of a result: versioned JSON and safetensors. See docs/saving.md."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fastforget.core.cohort import section
from fastforget.core.edited import attach, edits_of, seal, without_edits
from fastforget.core.files import write_atomically
from fastforget.core.models import anchor
from fastforget.core.weights import digest, digests, plain_weights
from fastforget.evidence.report import Report
from fastforget.instant.edit import Edit
from fastforget.instant.smoothing import HeadSmoothing, ModelSmoothing
from fastforget.instant.unknown import RunnerUp

Folder = str | os.PathLike[str]
EDITS = {kind.__name__: kind for kind in (Edit, HeadSmoothing, ModelSmoothing, RunnerUp)}
FORMAT = 1
MANIFEST = "fastforget.json"


def _checksum(manifest: dict[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _tensor_file(manifest: Path, sha256: str) -> Path:
    return manifest.with_name(f"{manifest.stem}-{sha256[:16]}.safetensors")


def check_free(folder: Folder, overwrite: bool) -> None:
    if Path(folder).is_file():
        raise FileExistsError(f"{folder} is a file; a result is saved as a folder")
    if (Path(folder) / MANIFEST).exists() and not overwrite:
        raise FileExistsError(f"{folder} already holds a result, and overwrite is not set")


def save(
    folder: Folder,
    model: nn.Module,
    report: Report,
    base: dict[str, str],
    *,
    overwrite: bool,
) -> None:
    folder = Path(folder)
    check_free(folder, overwrite)
    edits, tensors = describe(model, base)
    write(folder, MANIFEST, {"base": base, "edits": edits, "report": report.to_dict()}, tensors)


def describe(
    model: nn.Module, base: dict[str, str]
) -> tuple[list[dict[str, Any]], dict[str, Tensor]]:
    """The model's edits, with their tensors and the weights whose digests are not in `base`."""
    weights = plain_weights(model)
    tensors = {
        f"weights/{name}": x
        for name, x in weights.items()
        if name not in base or digest(x) != base[name]
    }
    edits = []
    for number, (name, edited) in enumerate(edits_of(model)):
        if edited.seal is not None:
            edited.seal.check()
        edit = edited.edit
        tensors |= {f"edits/{number}/{key}": x for key, x in edit.named_buffers()}
        kind = type(edit).__name__
        edits.append({"module": name, "side": edited.side, "kind": kind, "settings": edit.settings})
    return edits, tensors


def rebuild(plain: nn.Module, edits: list[dict[str, Any]], tensors: dict[str, Tensor]) -> nn.Module:
    """The inverse of `describe`. It changes `plain`."""
    plain.load_state_dict(section(tensors, "weights"), strict=False)
    model, device = plain, anchor(plain).device
    for number, entry in enumerate(edits):
        kind: Any = EDITS[entry["kind"]]
        edit = kind(**section(tensors, f"edits/{number}"), **entry["settings"])
        model = attach(model, entry["module"], edit.to(device), entry["side"])
    return model.eval()


def write(folder: Folder, name: str, manifest: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """The manifest names the tensor file and is written last, so it switches both at once."""
    content = safetensors.torch.save({key: x.contiguous().clone() for key, x in tensors.items()})
    manifest = {"format": FORMAT, "tensors": hashlib.sha256(content).hexdigest(), **manifest}
    manifest = json.loads(json.dumps(manifest))  # as it will be read
    path = Path(folder) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(_tensor_file(path, manifest["tensors"]), content)
    write_atomically(
        path, json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1).encode()
    )
    for old in path.parent.glob(_tensor_file(path, "?" * 16).name):
        if old != _tensor_file(path, manifest["tensors"]):
            old.unlink()


def read(folder: Folder, name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    manifest = _read_manifest(Path(folder) / name)
    path = _tensor_file(Path(folder) / name, manifest["tensors"])
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != manifest["tensors"]:
        raise ValueError(f"{path} is truncated or was altered after it was saved")
    return manifest, safetensors.torch.load(content)


def _read_manifest(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} holds no saved result: {path.name} is missing")
    try:
        manifest = json.loads(path.read_bytes())
        newer = manifest["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is truncated or is not a saved result") from None
    if newer:
        raise ValueError(
            f"{path} has format {manifest['format']}, and this fastforget reads up to {FORMAT}; "
            "upgrade fastforget"
        )
    if manifest.get("checksum") != _checksum(manifest):
        raise ValueError(f"{path} was altered after it was saved")
    return manifest


def load_report(folder: Folder) -> Report:
    """The report that was saved with a result."""
    return Report.from_dict(_read_manifest(Path(folder) / MANIFEST)["report"])


@torch.inference_mode(False)
def load(folder: Folder, model: nn.Module) -> nn.Module:
    """A repaired copy of `model`, which must have the weights that the result was made from."""
    manifest, tensors = read(folder, MANIFEST)
    model = without_edits(model)
    base, found = manifest["base"], digests(model)
    if different := [name for name in base | found if base.get(name) != found.get(name)]:
        raise ValueError(
            f"model is not the one that {folder} was made from: {len(different)} of {len(base)} "
            f"tensors differ in name, shape, dtype or value, the first being {different[0]}"
        )
    return seal(rebuild(model, manifest["edits"], tensors))
