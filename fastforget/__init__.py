"""Make a trained PyTorch classifier forget, and see whether it worked."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that `fastforget --help` does not wait for torch.
_HOMES = {
    "InstantForget": "instant.paper",
    "MaskedAdamW": "ops.optimizers",
    "MaskedSGD": "ops.optimizers",
    "SaliencyMask": "ops.mask",
    "confusion_loss": "ops.confusion",
    "masked_update_": "ops.update",
    "saliency_mask": "ops.mask",
    "Report": "audit.report",
    "Restore": "instant.auto",
    "Result": "result",
    "UnlearningFailed": "result",
    "detect": "instant.gates",
    "load": "storage",
    "load_report": "storage",
    "project_smooth": "ops.project_smooth",
    "remove_edits": "core.edited",
    "remove_trigger": "jobs.trigger",
}
__all__ = [*_HOMES, "triggers"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fastforget' has no attribute {name!r}")
    module = importlib.import_module(f"fastforget.{_HOMES.get(name, name)}")
    globals()[name] = value = getattr(module, name) if name in _HOMES else module
    return value
