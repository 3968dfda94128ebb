"""Readers for the public data sets that the demo and the benchmarks use."""

import gzip
import io
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Labelled(NamedTuple):
    inputs: Tensor
    labels: Tensor

    def take(self, index: slice | Tensor) -> "Labelled":
        return Labelled(self.inputs[index], self.labels[index])


def _images(pixels: np.ndarray, labels: np.ndarray) -> Labelled:
    """From `[N, H, W, C]` bytes to `[N, C, H, W]` floats in [0, 1]."""
    return Labelled(torch.tensor(pixels).permute(0, 3, 1, 2) / 255, torch.tensor(labels).long())


def fashion_sample() -> Labelled:
    """The part of Fashion-MNIST that ships with the package."""
    with (resources.files(__package__) / "data/fashion_mnist.npz").open("rb") as file:
        arrays = np.load(file)
        return _images(arrays["images"][..., None], arrays["labels"])


def read_idx(folder: Path, split: str) -> Labelled:
    """MNIST or Fashion-MNIST from the publishers' gzipped IDX files."""
    prefix = {"train": "train", "test": "t10k"}[split]

    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return _images(read("images-idx3", 16).reshape(-1, 28, 28, 1), read("labels-idx1", 8))


def read_parquet(folder: Path, split: str, label: str = "label") -> Labelled:
    """CIFAR in the Hugging Face layout: `train-*.parquet` with encoded images under `img`."""
    import pyarrow.parquet
    from PIL import Image

    files = sorted(folder.glob(f"{split}-*.parquet"))
    if not files:
        raise FileNotFoundError(f"no {split}-*.parquet file in {folder}")
    table = pyarrow.parquet.read_table(files)
    encoded = (io.BytesIO(cell["bytes"]) for cell in table["img"].to_pylist())
    pixels = np.stack([np.asarray(Image.open(image).convert("RGB")) for image in encoded])
    return _images(pixels, table[label].to_numpy())
