"""The saved form of a result: versioned JSON and safetensors. See docs/saving.md."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fastforget.audit.report import Report
from fastforget.core.cohort import section
from fastforget.core.edited import Attachment, attach, edits_of, seal, without_edits
from fastforget.core.files import write_atomically
from fastforget.core.models import anchor
from fastforget.core.weights import digest, digests, plain_weights

FORMAT = 1
MANIFEST = "fastforget.json"


def _checksum(manifest: dict[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _tensor_file(sha256: str) -> str:
    return f"tensors-{sha256[:16]}.safetensors"


def check_free(folder: str | os.PathLike[str], overwrite: bool) -> None:
    if Path(folder).is_file():
        raise FileExistsError(f"{folder} is a file; a result is saved as a folder")
    if (Path(folder) / MANIFEST).exists() and not overwrite:
        raise FileExistsError(f"{folder} already holds a result, and overwrite is not set")


def save(
    folder: str | os.PathLike[str],
    model: nn.Module,
    report: Report,
    base: dict[str, str],
    *,
    overwrite: bool,
) -> None:
    folder = Path(folder)
    check_free(folder, overwrite)
    weights = plain_weights(model)
    tensors = {f"weights/{name}": x for name, x in weights.items() if digest(x) != base.get(name)}
    edits = []
    for number, (name, edited) in enumerate(edits_of(model)):
        if edited.seal is not None:
            edited.seal.check()
        edit = edited.edit
        tensors |= {f"edits/{number}/{key}": x for key, x in edit.named_buffers()}
        kind = type(edit).__name__
        edits.append({"module": name, "side": edited.side, "kind": kind, "settings": edit.settings})
    content = safetensors.torch.save({key: x.contiguous().clone() for key, x in tensors.items()})
    sha256 = hashlib.sha256(content).hexdigest()
    manifest = {
        "format": FORMAT,
        "tensors": sha256,
        "base": base,
        "edits": edits,
        "report": report.to_dict(),
    }
    text = json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1)

    # The manifest names the tensor file and is written last, so it switches both at once.
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / _tensor_file(sha256), content)
    write_atomically(folder / MANIFEST, text.encode())
    for old in folder.glob(_tensor_file("?" * 16)):
        if old.name != _tensor_file(sha256):
            old.unlink()


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no saved result: {MANIFEST} is missing")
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


def load_report(folder: str | os.PathLike[str]) -> Report:
    """The report that was saved with a result."""
    return Report.from_dict(_read_manifest(Path(folder))["report"])


@torch.inference_mode(False)
def load(folder: str | os.PathLike[str], model: nn.Module) -> nn.Module:
    """A repaired copy of `model`, which must have the weights that the result was made from."""
    manifest = _read_manifest(Path(folder))
    path = Path(folder) / _tensor_file(manifest["tensors"])
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != manifest["tensors"]:
        raise ValueError(f"{path} is truncated or was altered after it was saved")
    model = without_edits(model)
    base, found = manifest["base"], digests(model)
    if different := [name for name in base | found if base.get(name) != found.get(name)]:
        raise ValueError(
            f"model is not the one that {folder} was made from: {len(different)} of {len(base)} "
            f"tensors differ in name, shape, dtype or value, the first being {different[0]}"
        )
    tensors = safetensors.torch.load(content)
    model.load_state_dict(section(tensors, "weights"), strict=False)
    device = anchor(model).device
    for number, entry in enumerate(manifest["edits"]):
        kind: Any = Attachment.kinds[entry["kind"]]
        edit = kind(**section(tensors, f"edits/{number}"), **entry["settings"])
        model = attach(model, entry["module"], edit.to(device), entry["side"])
    return seal(model.eval())
