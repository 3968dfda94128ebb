"""What every job returns, and what it raises when it cannot forget."""

import os
from dataclasses import dataclass, field

from torch import nn

from fastforget import storage
from fastforget.evidence.report import Report


@dataclass(frozen=True, repr=False)
class Result:
    """`model` is called like the original, and is in evaluation mode."""

    model: nn.Module
    report: Report
    base: dict[str, str] = field(compare=False)  # a digest of each of the original's weights

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write what differs from the original model, and the report, for `ff.load`."""
        storage.save(folder, self.model, self.report, self.base, overwrite=overwrite)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    def __repr__(self) -> str:
        return str(self.report)


class UnlearningFailed(RuntimeError):
    """The default method could not forget within its budget. `result` is its best attempt."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result, self.report, self.model = result, result.report, result.model

    def __str__(self) -> str:
        return f"{'; '.join(self.report.failures)}. The best attempt is this error's `result`."
