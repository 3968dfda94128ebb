"""Everything that a federation must remember, and its checkpoint."""

import dataclasses
from dataclasses import dataclass, field

from torch import nn

from fastforget import storage
from fastforget.core.cohort import prefixed, section
from fastforget.core.edited import attach, edits_of, without_edits
from fastforget.core.fedavg import History, Trace
from fastforget.core.weights import plain_weights
from fastforget.instant.edit import Edit
from fastforget.storage import Folder

MANIFEST = "federation.json"


@dataclass(frozen=True)
class State:
    """Replaced whole when a round or a request succeeds, and not at all when it fails."""

    model: nn.Module  # as trained: removed triggers are not part of it
    round: int = 0
    run: tuple[int, int] = (0, 0)  # the first and last round of the latest call of train
    gone: tuple[int, ...] = ()  # clients
    dropped: dict[int, list[int]] = field(default_factory=dict)  # samples
    columns: tuple[int, ...] = ()
    erasure: Edit | None = None
    triggers: int = 0  # how many were removed
    history: History | None = None


def save_state(folder: Folder, state: State, clients: int, sent: int) -> None:
    tensors = prefixed("weights", plain_weights(state.model))
    if state.erasure is not None:
        tensors |= prefixed("erasure", dict(state.erasure.named_buffers()))
    traces = {} if state.history is None else state.history.traces
    for index, trace in traces.items():
        tensors |= prefixed(f"residual/{index}", trace.residual) | prefixed(
            f"offset/{index}", trace.offset
        )
    plain = {name: getattr(state, name) for name in ("round", "run", "gone", "columns", "triggers")}
    manifest = plain | {
        "clients": clients,
        "bytes": sent,
        "dropped": list(state.dropped.items()),
        "attached": bool(state.erasure is not None and edits_of(state.model)),
        "energy": 0.0 if state.history is None else state.history.energy,
        "shares": [(index, trace.share) for index, trace in traces.items()],
    }
    storage.write(folder, MANIFEST, manifest, tensors)


def load_state(folder: Folder, fresh: State, clients: int) -> tuple[State, int]:
    """The saved state, in `fresh`'s architecture, and the bytes sent so far."""
    manifest, tensors = storage.read(folder, MANIFEST)
    if manifest["clients"] != clients:
        raise ValueError(
            f"the checkpoint in {folder} has {manifest['clients']} clients, not {clients}"
        )
    model = without_edits(fresh.model) if manifest["attached"] else fresh.model
    weights, saved = plain_weights(model), section(tensors, "weights")
    if {k: x.shape for k, x in weights.items()} != {k: x.shape for k, x in saved.items()}:
        raise ValueError(f"the checkpoint in {folder} is of another architecture")
    for name, weight in weights.items():
        weight.copy_(saved[name])
    erasure = Edit(**parts) if (parts := section(tensors, "erasure")) else None  # type: ignore[arg-type]
    if manifest["attached"] and erasure is not None:
        model = attach(model, "", erasure, "input")
    traces = {
        index: Trace(
            section(tensors, f"residual/{index}"), section(tensors, f"offset/{index}"), share
        )
        for index, share in manifest["shares"]
    }
    state = dataclasses.replace(
        fresh,
        model=model,
        erasure=erasure,
        dropped=dict(manifest["dropped"]),
        history=History(traces, manifest["energy"]) if traces else None,
        round=manifest["round"],
        triggers=manifest["triggers"],
        run=tuple(manifest["run"]),
        gone=tuple(manifest["gone"]),
        columns=tuple(manifest["columns"]),
    )
    return state, manifest["bytes"]
