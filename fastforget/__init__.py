"""Make a trained PyTorch classifier forget, and see whether it worked."""

import importlib
from typing import Any

__version__ = "0.3.3"

# Names load on first use, so that `fastforget --help` does not wait for torch.
# __init__.pyi lists them for type checkers and editors.
_HOMES = {
    "ClientError": "core.cohort",
    "Comparison": "jobs.compare",
    "Confuse": "confuse.paper",
    "Federation": "federated.federation",
    "InstantForget": "instant.paper",
    "MaskedAdamW": "ops.optimizers",
    "MaskedSGD": "ops.optimizers",
    "Report": "evidence.report",
    "Restore": "instant.auto",
    "Result": "result",
    "SaliencyMask": "ops.mask",
    "Sgd": "core.training",
    "Shadows": "evidence.shadows",
    "UnlearningFailed": "result",
    "audit": "jobs.audit",
    "compare": "jobs.compare",
    "confusion_loss": "ops.confusion",
    "detect": "core.gates",
    "forget": "jobs.forget",
    "forget_class": "jobs.forget",
    "forget_feature": "jobs.forget",
    "load": "storage",
    "load_report": "storage",
    "masked_update_": "ops.update",
    "project_smooth": "ops.project_smooth",
    "remove_edits": "core.edited",
    "remove_trigger": "jobs.trigger",
    "saliency_mask": "ops.mask",
    "train_shadows": "evidence.shadows",
}
_MODULES = {"baselines": "baselines", "partition": "federated.partition", "triggers": "triggers"}
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fastforget' has no attribute {name!r}")
    module = importlib.import_module(f"fastforget.{(_HOMES | _MODULES)[name]}")
    globals()[name] = value = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return __all__
