"""Image files and folders as model inputs."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastforget.cli.models import Opened
from fastforget.core.extras import extra
from fastforget.triggers import Trigger

_SUFFIXES = {
    ".bmp",
    ".gif",
    ".jpeg",
    ".jpg",
    ".jfif",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
    ".heic",
    ".avif",
}


def list_images(folder: Path, named: bool) -> tuple[list[Path], list[str] | None]:
    """The image files, and the name of the subfolder that each lies in, unless there are none."""
    files = sorted(
        path
        for child in folder.iterdir()  # so that a class folder may be a link
        for path in ([child] if child.is_file() else child.rglob("*"))
        if path.suffix.lower() in _SUFFIXES
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    )
    if not files:
        raise ValueError(f"{folder} holds no images")
    parts = [path.relative_to(folder).parts for path in files]
    loose = [path for path, own in zip(files, parts, strict=True) if len(own) == 1]
    if loose and len(loose) < len(files):
        raise ValueError(f"{loose[0]} is not in a class folder, as the other images are")
    if all(len(own) > 2 for own in parts):
        raise ValueError(
            f"{folder} has folders inside its class folders; did you mean {folder / parts[0][0]}?"
        )
    names = sorted({own[0] for own in parts}) if not loose else []
    if all(map(str.isdigit, names)) and names != sorted(names, key=int) and not named:
        raise ValueError(
            f"the class folders of {folder} sort differently as numbers and as text, and training "
            "may have used either; give the model's order with --class-names"
        )
    return files, None if loose else [own[0] for own in parts]


class Pictures:
    def __init__(self, opened: Opened) -> None:
        first = next((m for m in opened.model.modules() if isinstance(m, nn.Conv2d)), None)
        self.channels, self.size = 3 if first is None else first.in_channels, opened.size
        if len(opened.mean) not in (1, self.channels):
            raise ValueError(
                f"the model takes {self.channels} channel(s); give --normalize to match"
            )
        self.mean, self.std = (torch.tensor(x)[:, None, None] for x in (opened.mean, opened.std))

    def decode(self, source: Path | bytes, name: str) -> np.ndarray:
        """`[H, W, C]` bytes."""
        Image, ImageOps = (extra(f"PIL.{module}", "files") for module in ("Image", "ImageOps"))
        try:
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
                image = ImageOps.exif_transpose(file)
                if image.mode.startswith("I"):  # convert would clip 16 bits and not scale them
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                return np.atleast_3d(image.convert("L" if self.channels == 1 else "RGB"))
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"{name} cannot be read as an image ({error})") from None

    def inputs(self, images: Sequence[np.ndarray], names: Sequence[str]) -> Tensor:
        pixels = [torch.tensor(image).permute(2, 0, 1) / 255 for image in images]
        if self.size is not None:
            pixels = [
                F.interpolate(x[None], self.size, mode="bilinear", antialias=True)[0]
                for x in pixels
            ]
        for x, name in zip(pixels, names, strict=True):
            if x.shape != pixels[0].shape:
                raise ValueError(f"{name} and {names[0]} differ in size; give --size")
        return (torch.stack(pixels).expand(-1, self.channels, -1, -1) - self.mean) / self.std

    def on_pixels(self, trigger: Trigger) -> Trigger:
        """A trigger is defined on pixels in [0, 1], and the model sees them normalised."""

        def apply(x: Tensor) -> Tensor:
            mean, std = self.mean.to(x), self.std.to(x)
            return (trigger(x * std + mean).clamp(0, 1) - mean) / std

        return apply
