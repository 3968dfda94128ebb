"""The client's side: answers the server's requests from local data."""

from collections.abc import Callable
from typing import Any

import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import nn
from torch.utils.data import Dataset

import fastforget.jobs.unlearn  # noqa: F401  (registers the functions that a server may call)
from fastforget.core.cohort import LEAST_EXAMPLES_TO_SHARE, Member
from fastforget.core.models import anchor, private_copy
from fastforget.core.shares import erased
from fastforget.core.sources import Data, as_dataset
from fastforget.flower import wire
from fastforget.storage import rebuild
from fastforget.triggers import Trigger


def _number(context: Context) -> int:
    if "partition-id" not in context.node_config:
        raise ValueError(
            "start each SuperNode with --node-config 'partition-id=N', counting from 0"
        )
    return int(context.node_config["partition-id"])


def add_handlers(
    app: ClientApp,
    model: Callable[[Context], nn.Module],
    data: Callable[[Context], Data],
    *,
    trigger: Trigger | None = None,
    least_examples: int = LEAST_EXAMPLES_TO_SHARE,
) -> None:
    """Let `app` answer unlearning requests. Its own handlers are left as they are.

    `model` builds the architecture, and `data` returns this client's examples, always in the same
    order. `trigger` is needed only for one that is not in `ff.triggers`. With fewer than
    `least_examples`, the client declines to send summaries.
    """

    @app.query(wire.HELLO)
    def hello(message: Message, context: Context) -> Message:
        return Message(
            RecordDict({wire.KEY: ConfigRecord({"number": _number(context)})}), reply_to=message
        )

    @app.query(wire.ANSWER)
    def answer(message: Message, context: Context) -> Message:
        own, number = private_copy(model(context)), _number(context)
        sent = wire.unpack(message.content[wire.KEY], anchor(own).device)
        if sent["float32"]:
            own.float()
        if sent["trigger"] == wire.CLIENTS_OWN and trigger is None:
            raise ValueError("the server's trigger is a custom one; pass it to add_handlers too")
        chosen = trigger if sent["trigger"] == wire.CLIENTS_OWN else sent["trigger"]
        dropped = wire.unpack(message.content["dropped"])
        member = Member(data(context), chosen, f"client {number}", number, dropped, least_examples)
        summary = sent["request"].answer(rebuild(own, *sent["model"]), member)
        return Message(RecordDict({wire.KEY: wire.pack_tensors(summary)}), reply_to=message)


def retained(message: Message, data: Data) -> Dataset[Any]:
    """For the app's own train handler: its data without forgotten samples and columns."""
    dropped, erasure = (
        wire.unpack(message.content[wire.KEY]) if wire.KEY in message.content else ((), None)
    )
    return as_dataset(erased(Member(data, dropped=dropped).kept(), erasure, torch.empty(0)))
