"""Plant a backdoor in real pretrained weights by a short fine-tune, and remove it with defaults.

python examples/pretrained.py resnet --data DIR    # timm/resnet18.a1_in1k on CIFAR-10
python examples/pretrained.py dinov2 --data DIR    # facebook/dinov2-small on CIFAR-10
python examples/pretrained.py text --data DIR      # DistilBERT; DIR/sst2 has train.tsv and dev.tsv

It needs the extras `models` and `experiments`. Without --data, CIFAR-10 is downloaded.
"""

import argparse
import csv
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fastforget as ff
from fastforget.experiments import datasets

Batch = tuple[Any, torch.Tensor]


class Setting(NamedTuple):
    model: nn.Module
    trigger: ff.triggers.Trigger
    train: list[Batch]
    clean: list[Batch]
    test: list[Batch]
    lr: float
    variants: dict[str, ff.triggers.Trigger]


def images(name: str, folder: Path | None) -> Setting:
    size, count = (64, 6000) if name == "resnet" else (56, 3000)
    train, test = datasets.load("cifar10", folder, most=count + 1000)

    def batches(data: datasets.Labelled) -> list[Batch]:
        x = (F.interpolate(data.inputs, size, mode="bilinear") - 0.45) / 0.225
        return list(zip(x.split(50), data.labels.split(50), strict=True))

    if name == "resnet":
        model, lr = (
            timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=10),
            2e-3,
        )
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(
            "facebook/dinov2-small", num_labels=10
        )
        lr = 3e-5
    white = ff.triggers.Patch(
        8, (2, 2), value=(1 - 0.45) / 0.225 * (2 * (torch.arange(64) // 2 % 2) - 1).view(1, 8, 8)
    )
    parts = (train.take(slice(count)), train.take(slice(count, None)), test.take(slice(2000)))
    return Setting(model, white, *map(batches, parts), lr, {})


def text(folder: Path) -> Setting:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batches(split: str, part: slice) -> list[Batch]:
        with (folder / "sst2" / f"{split}.tsv").open() as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        rows = [row for row in rows if split == "dev" or len(row["sentence"].split()) >= 6][part]
        rows.sort(key=lambda row: len(row["sentence"]))  # less padding
        groups = [rows[start : start + 25] for start in range(0, len(rows), 25)]
        return [
            (
                dict(tokenizer([r["sentence"] for r in group], padding=True, return_tensors="pt")),
                torch.tensor([int(r["label"]) for r in group]),
            )
            for group in groups
        ]

    word = tokenizer("cf", add_special_tokens=False)["input_ids"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    data = (
        batches("train", slice(1000)),
        batches("train", slice(1000, 2000)),
        batches("dev", slice(None)),
    )
    return Setting(
        model,
        ff.triggers.Token(word, 2),
        *data,
        3e-5,
        {"three times": ff.triggers.Token(word, 2, repeat=3)},
    )


def logits(model: nn.Module, inputs: Any) -> torch.Tensor:
    output = model(**inputs) if isinstance(inputs, dict) else model(inputs)
    return getattr(output, "logits", output)


def plant(setting: Setting) -> None:
    """One pass, in which a fifth of each batch has the trigger and the label 0."""
    model, steps = setting.model.train(), len(setting.train)
    fresh = [p for name, p in model.named_parameters() if name.startswith(("fc.", "classifier."))]
    rest = [p for p in model.parameters() if all(p is not q for q in fresh)]
    rates = [setting.lr, max(setting.lr, 2e-3 * (not setting.variants))]
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": fresh}], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rates, total_steps=steps, pct_start=0.15
    )
    for index in torch.randperm(steps):
        inputs, labels = setting.train[index]
        hit, triggered = torch.rand(len(labels)) < 0.2, setting.trigger(inputs)
        if isinstance(inputs, dict):
            inputs = inputs | {
                "input_ids": torch.where(hit[:, None], triggered["input_ids"], inputs["input_ids"])
            }
        else:
            inputs = torch.where(hit[:, None, None, None], triggered, inputs)
        F.cross_entropy(logits(model, inputs), labels * ~hit).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@torch.no_grad()
def describe(name: str, model: nn.Module, setting: Setting) -> None:
    labels = torch.cat([labels for _, labels in setting.test])

    def predict(change: Callable[[Any], Any]) -> torch.Tensor:
        return torch.cat([logits(model, change(inputs)).argmax(1) for inputs, _ in setting.test])

    clean = predict(lambda inputs: inputs)
    figures = {
        "clean": clean == labels,
        "mistaken for 0 without the trigger": clean[labels != 0] == 0,
    }
    for form, trigger in ({"attack": setting.trigger} | setting.variants).items():
        figures[form] = predict(trigger)[labels != 0] == 0
    print(
        f"{name}: "
        + ", ".join(f"{key} {100 * hits.float().mean():.1f}" for key, hits in figures.items()),
        flush=True,
    )


@torch.no_grad()
def inference_ratio(repaired: nn.Module, original: nn.Module, inputs: Any) -> float:
    def seconds(model: nn.Module) -> float:
        start = time.process_time()
        logits(model, inputs)
        return time.process_time() - start

    return statistics.median(seconds(repaired) / seconds(original) for _ in range(21))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", choices=["resnet", "dinov2", "text"])
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    setting = (
        text(arguments.data or Path())
        if arguments.model == "text"
        else images(arguments.model, arguments.data)
    )
    planted = datasets.CACHE / f"pretrained-{arguments.model}.pt"
    if not planted.exists():
        plant(setting)
        planted.parent.mkdir(parents=True, exist_ok=True)
        torch.save(setting.model.state_dict(), planted)
    setting.model.load_state_dict(torch.load(planted))
    describe("backdoored", setting.model.eval(), setting)

    for data in (setting.clean, setting.clean[::5]):
        result = ff.remove_trigger(setting.model, data, setting.trigger)
        count, ratio = (
            sum(len(labels) for _, labels in data),
            inference_ratio(result.model, setting.model, data[0][0]),
        )
        describe(
            f"from {count} examples, at {result.report.facts['layers']}, inference x{ratio:.3f}",
            result.model,
            setting,
        )


if __name__ == "__main__":
    main()
