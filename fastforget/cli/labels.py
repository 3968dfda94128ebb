"""Labels in a file as the model's class numbers. A guess here would spoil every figure."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_WHOLE = re.compile(r"(-?\d+)([.,]0*)?")


def class_numbers(
    labels: Sequence[Any], classes: int, names: Sequence[str] | None, where: str
) -> tuple[Tensor, Sequence[str] | None]:
    """Also returns the class names, which a file that has every class can supply."""
    texts = ["" if x is None else str(int(x) if isinstance(x, bool) else x).strip() for x in labels]
    if "" in texts:
        raise ValueError(f"{where}: example {texts.index('') + 1} has no label")
    if names is not None and len(names) != classes:
        raise ValueError(f"there are {len(names)} class names, but the model has {classes} classes")
    found = sorted(set(texts))
    known = {name.casefold(): number for number, name in enumerate(names or ())}
    if not all(text.casefold() in known for text in found):
        wholes = {text: int(match[1]) for text in found if (match := _WHOLE.fullmatch(text))}
        if len(wholes) == len(found):
            if wrong := [n for n in wholes.values() if not 0 <= n < classes]:
                raise ValueError(
                    f"{where} has the label {wrong[0]}, but the classes are 0 to {classes - 1}"
                )
            return torch.tensor([wholes[text] for text in texts]), names
        if names is not None:
            unknown = next(
                text for text in found if text.casefold() not in known and text not in wholes
            )
            raise ValueError(
                f"{where} has the label {unknown!r}; the classes are {', '.join(names[:20])}"
            )
        # Sorted order is what torchvision's ImageFolder and scikit-learn's encoders train with.
        known = {name.casefold(): number for number, name in enumerate(found)}
        if len(known) != len(found) or len(found) != classes:
            raise ValueError(
                f"{where} has {len(found)} different labels ({', '.join(found[:8])}) and the model "
                f"{classes} classes; give them in the model's order with --class-names"
            )
        names = found
    return torch.tensor([known[text.casefold()] for text in texts]), names
