"""Readers for the public data sets that the demo and the benchmarks use."""

import gzip
import io
import os
import pickle
import urllib.request
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastforget.core.extras import extra
from fastforget.core.files import write_atomically

CACHE = Path(os.environ.get("FASTFORGET_CACHE", Path.home() / ".cache/fastforget"))
IMAGE_SETS = {"mnist": 10, "fashion": 10, "cifar10": 10, "cifar20": 20, "cifar100": 100}
ADULT_SEX = 0  # the column, which is 1 for men
_ADULT_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/adult/"
_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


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
    """MNIST or Fashion-MNIST from the publishers' IDX files, gzipped or not."""
    prefix = {"train": "train", "test": "t10k"}[split]

    def read(name: str, header: int) -> np.ndarray:
        path = folder / f"{prefix}-{name}-ubyte"
        content = (
            path.read_bytes()
            if path.exists()
            else gzip.decompress(path.with_suffix(".gz").read_bytes())
        )
        return np.frombuffer(content, np.uint8, offset=header)

    return _images(read("images-idx3", 16).reshape(-1, 28, 28, 1), read("labels-idx1", 8))


def read_parquet(
    folder: Path, split: str, label: str = "label", most: int | None = None
) -> Labelled:
    """CIFAR in the Hugging Face layout: `train-*.parquet` with encoded images under `img`."""
    parquet, Image = extra("pyarrow.parquet", "experiments"), extra("PIL.Image", "experiments")

    files = sorted(folder.glob(f"{split}-*.parquet"))
    if not files:
        raise FileNotFoundError(f"no {split}-*.parquet file in {folder}")
    table = parquet.read_table(files).slice(0, most)
    encoded = (io.BytesIO(cell["bytes"]) for cell in table["img"].to_pylist())
    pixels = np.stack([np.asarray(Image.open(image).convert("RGB")) for image in encoded])
    return _images(pixels, table[label].to_numpy())


def _torchvision_cifar(name: str, root: Path, split: str, download: bool) -> Labelled:
    sets = extra("torchvision.datasets", "experiments")
    data = (sets.CIFAR10 if name == "cifar10" else sets.CIFAR100)(
        root, split == "train", download=download
    )
    labels = data.targets
    if name == "cifar20":  # torchvision has checked this file's digest, but drops the coarse labels
        content = (root / data.base_folder / split).read_bytes()
        labels = pickle.loads(content, encoding="latin1")["coarse_labels"]
    return _images(data.data, np.array(labels))


def _read_images(name: str, root: Path, split: str, download: bool, most: int | None) -> Labelled:
    if name in ("mnist", "fashion"):
        kind = "MNIST" if name == "mnist" else "FashionMNIST"
        if name == "fashion" and not (root / kind).exists() and _DEBIAN_FASHION.exists():
            return read_idx(_DEBIAN_FASHION, split)
        if download:
            getattr(extra("torchvision.datasets", "experiments"), kind)(root, download=True)
        return read_idx(root / kind / "raw", split)
    folder = root / ("cifar10" if name == "cifar10" else "cifar100")
    if folder.exists():
        label = {"cifar10": "label", "cifar20": "coarse_label", "cifar100": "fine_label"}[name]
        return read_parquet(folder, split, label, most)
    return _torchvision_cifar(name, root, split, download)


def read_adult(folder: Path, download: bool) -> tuple[Labelled, Labelled]:
    """Sex, standardised numbers, then one-hot categories. Class 1 is "<=50K", as in CONFUSE."""
    pandas, frames = extra("pandas", "experiments"), []
    for name in ("adult.data", "adult.test"):
        if download and not (folder / name).exists():
            folder.mkdir(parents=True, exist_ok=True)
            with urllib.request.urlopen(_ADULT_URL + name, timeout=60) as reply:
                write_atomically(folder / name, reply.read())
        frames.append(
            pandas.read_csv(folder / name, header=None, skipinitialspace=True, comment="|")
        )
    table, size = pandas.concat(frames), len(frames[0])
    labels, sex = table.pop(14).str.startswith("<=50K"), table.pop(9) == "Male"
    numbers = table.select_dtypes("number")
    numbers = (numbers - numbers[:size].mean()) / numbers[:size].std()
    columns = pandas.concat(
        [sex, numbers, pandas.get_dummies(table.select_dtypes(exclude="number"))], axis=1
    )
    data = Labelled(
        torch.tensor(columns.to_numpy("float32")), torch.tensor(labels.to_numpy("int64"))
    )
    return data.take(slice(size)), data.take(slice(size, None))


_LAYOUTS = {
    "mnist": "MNIST/raw/{train,t10k}-{images-idx3,labels-idx1}-ubyte.gz",
    "fashion": "FashionMNIST/raw/{train,t10k}-{images-idx3,labels-idx1}-ubyte.gz",
    "cifar10": "cifar10/{train,test}-*.parquet, or torchvision's cifar-10-batches-py/",
    "cifar20": "cifar100/{train,test}-*.parquet, or torchvision's cifar-100-python/",
    "cifar100": "cifar100/{train,test}-*.parquet, or torchvision's cifar-100-python/",
    "adult": "adult/adult.data and adult/adult.test",
}


def load(
    name: str, folder: Path | None = None, most: int | None = None
) -> tuple[Labelled, Labelled]:
    """The train and test sets, or the first `most` of each. Without a folder they download."""
    root, download = folder or CACHE / "data", folder is None
    try:
        if name == "adult":
            train, test = read_adult(root / "adult", download)
        else:
            train, test = (
                _read_images(name, root, split, download, most) for split in ("train", "test")
            )
    except (OSError, RuntimeError) as error:
        raise FileNotFoundError(
            f"cannot get {name} ({str(error).splitlines()[0]}). Put {_LAYOUTS[name]} in "
            f"{root if folder else 'a folder, and pass that as --data'}."
        ) from None
    return train.take(slice(most)), test.take(slice(most))
