"""What the library adds to the user's own model: time outside it, memory, traffic and import."""

import contextlib
import gc
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import fastforget as ff
from bench import zoo
from bench.timing import Row, clock, once, peak_bytes, race, record
from fastforget.experiments import models, training
from fastforget.instant.edit import Edit
from fastforget.ops.matmul import matmul


class Stopwatch:
    """Times a model's forward passes, in any copy of it, and every backward pass.

    The library's own hooks and edits run inside a forward pass, and are taken off.
    """

    seconds = 0.0

    @classmethod
    def start(cls, *_: object) -> None:
        cls.seconds -= clock()

    @classmethod
    def stop(cls, *_: object) -> None:
        cls.seconds += clock()

    @classmethod
    def counting(cls, function: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def timed(*arguments: object, **keywords: object) -> object:
            found, seconds = once(lambda: function(*arguments, **keywords))
            cls.seconds += sign * seconds
            return found

        return timed

    @classmethod
    def share(cls, job: Callable[[], object]) -> tuple[float, float]:
        """The job's seconds, and the percentage of them inside the model."""

        def discounting(register: Callable[..., Any]) -> Callable[..., Any]:
            return lambda module, hook, **how: register(module, cls.counting(hook, -1), **how)

        changes = [
            (torch.autograd, "_engine_run_backward", partial(cls.counting, sign=1)),
            (Edit, "forward", partial(cls.counting, sign=-1)),
            (nn.Module, "register_forward_hook", discounting),
            (nn.Module, "register_forward_pre_hook", discounting),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, change in changes:
                stack.enter_context(mock.patch.object(owner, name, change(getattr(owner, name))))
            gc.collect()  # or the first job pays for the garbage of torch's imports
            cls.seconds = 0.0
            seconds = once(job)[1]
        return seconds, 100 * cls.seconds / seconds


def inside_the_model(device: torch.device, pixels: int, count: int) -> Iterator[Row]:
    """On a ResNet-18 and random images, with `count` pairs or twice as many single images."""
    model = models.resnet18(10).to(device, memory_format=torch.channels_last).eval()
    x, patch = torch.rand(2 * count, 3, pixels, pixels, device=device), ff.triggers.Patch()
    y = torch.arange(2 * count) % 10
    clients = [(x[i::2], y[i::2]) for i in range(2)]
    training.train(model, x[:count], y[:count], epochs=5, lr=0.05)  # so there is much to forget
    model.register_forward_pre_hook(Stopwatch.start)
    model.register_forward_hook(Stopwatch.stop)
    fed = ff.Federation(model, clients, batch_size=128, progress=False)
    forget, retain, holdout = zip(
        *(t.tensor_split([count // 10, count]) for t in (x, y)), strict=True
    )
    jobs = {
        "remove_trigger": lambda: ff.remove_trigger(model, x[:count], patch, method="restore"),
        "instantforget": lambda: ff.remove_trigger(model, x[:count], patch, method="instantforget"),
        "forget": lambda: ff.forget(model, forget, retain, holdout=holdout, method="protected"),
        "audit": lambda: ff.audit(model, holdout, trigger=patch, forget=forget, retain=retain),
        "federated round": lambda: fed.train(1),
    }
    for name, job in jobs.items():
        seconds, share = Stopwatch.share(job)
        if device.type == "cuda" and seconds < 9:  # the first call loads and compiles kernels
            seconds, share = Stopwatch.share(job)
        task = f"{name}, ResNet-18, {count} at {pixels} pixels"
        yield {"task": task, "seconds": seconds, "percent_in_model": share}
    if device.type == "cuda":  # the stopwatch waits for the GPU at every turn
        for hooks in (model._forward_pre_hooks, model._forward_hooks):
            hooks.clear()
        task = f"instantforget without the stopwatch, ResNet-18, {count} at {pixels} pixels"
        yield {"task": task, "seconds": race({task: jobs["instantforget"]}, 3)[task]}


def streaming() -> Iterator[Row]:
    model, patch = zoo.backdoored("fashion", "patch"), zoo.TRIGGERS["patch"]
    images = zoo.splits("fashion").train.inputs

    def job(count: int) -> Callable[[], object]:
        return lambda: ff.remove_trigger(model, iter(images[:count].split(250)), patch)

    small, large = job(5000), job(50_000)
    ratios = {
        "time_ratio": once(large)[1] / once(small)[1],
        "memory_ratio": peak_bytes(large) / peak_bytes(small),
    }
    yield {"task": "remove_trigger, 50,000 against 5,000 images"} | ratios


def many_clients() -> Iterator[Row]:
    model, data = (
        models.mlp(64, 10, 256),
        [(torch.randn(64, 64), torch.randint(10, (64,))) for _ in range(1000)],
    )

    def job(count: int) -> Callable[[], object]:
        def run() -> None:
            fed = ff.Federation(model, data[:count], progress=False)
            fed.train(1)
            fed.forget(clients=[0], method="protected")

        return run

    job(10)()
    ratios = {
        "time_ratio": once(job(1000))[1] / once(job(100))[1],
        "memory_ratio": peak_bytes(job(1000)) / peak_bytes(job(10)),
    }
    yield {
        "task": "a round and a request, 1,000 clients against 100 (time) and 10 (memory)"
    } | ratios


def traffic() -> Iterator[Row]:
    """One client leaves and one stays, so each one's bytes can be read off the totals."""
    from fastforget.core.cohort import size_of
    from fastforget.federated.local import LocalClients

    sent = [0, 0]

    class Metered(LocalClients):
        def _exchange(self, request, model, who):  # noqa: ANN001, ANN202
            for index, summary in super()._exchange(request, model, who):
                sent[index] += size_of([request, model, summary])
                yield index, summary

    data, patch = zoo.splits("cifar10").train, ff.triggers.Patch()
    clients = [
        training.with_triggered_copies(data.take(slice(300)), patch),
        data.take(slice(300, 900)),
    ]
    pooled: list[Tensor] = [torch.cat(parts) for parts in zip(*clients, strict=True)]
    torch.manual_seed(0)
    model = zoo.cached(
        "resnet18-small",
        models.resnet18(10),
        lambda m: training.train(m, *pooled, epochs=4, lr=0.02, batch_size=64),
    )
    result = zoo.attempt(ff.Federation(model, Metered(clients)).forget, clients=[0])
    yield {
        "task": "forgetting a client, ResNet-18",
        "rounds": result.report.facts["rounds"],
        "fedavg_rounds_of_bytes": max(sent) / (2 * size_of(model)),
    }


def inference() -> Iterator[Row]:
    for name in ("patch", "blend"):
        model, images = zoo.backdoored("cifar10", name), zoo.splits("cifar10").validation.inputs
        repaired: nn.Module = ff.remove_trigger(model, images[:1000], zoo.TRIGGERS[name]).model
        for size in (1, 256):
            x = images[-size:]
            seconds = race(
                {"original": lambda m=model, x=x: m(x), "repaired": lambda m=repaired, x=x: m(x)},
                31,
            )
            yield {
                "task": f"inference, small CNN, {name}, batch {size}",
                "time_ratio": seconds["repaired"] / seconds["original"],
            }


def products() -> Iterator[Row]:
    """The largest product of a protected step in a ResNet-18."""
    a, b, out = torch.randn(8, 512, 576), torch.randn(8, 576, 576), torch.empty(8, 512, 576)
    seconds = race({f: partial(f, a, b, out=out) for f in (matmul, torch.matmul)})
    ratio = seconds[matmul] / seconds[torch.matmul]
    yield {"task": "a protected step's product, against BLAS", "time_ratio": ratio}


def importing() -> Iterator[Row]:
    for name, statement in (
        ("import", "pass"),
        ("import and first use", "fastforget.remove_trigger"),
    ):
        script = (
            "import time, torch; t = time.perf_counter(); import fastforget; "
            f"{statement}; print(time.perf_counter() - t)"
        )
        yield {
            "task": name,
            "seconds": min(
                float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3)
            ),
        }


@torch.no_grad()
def main(device: torch.device) -> None:
    larger = (224, 2000) if device.type == "cuda" else (64, 1000)
    rows = [*inside_the_model(device, 32, 1000), *inside_the_model(device, *larger)]
    if device.type == "cpu":
        parts = (streaming, many_clients, traffic, inference, products, importing)
        rows += [row for part in parts for row in part()]
    record("overheads", rows, device.type)
