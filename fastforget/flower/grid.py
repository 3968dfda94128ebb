"""The server's side: a federation's clients, reached through a Flower grid."""

import time
from collections.abc import Iterator, Sequence

import torch
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from torch import nn

from fastforget.core.cohort import Cohort, Request, Summary
from fastforget.core.models import anchor
from fastforget.flower import wire
from fastforget.ops.checks import check_count, check_number
from fastforget.storage import describe


class FlowerClients(Cohort):
    """Pass it to `ff.Federation` in place of the clients' data.

    Client i is the SuperNode with `partition-id=i`. A round needs answers from the share `quorum`
    of those asked, each within `timeout` seconds, and always from those being forgotten. At most
    `at_once` are asked at a time, which bounds the server's memory.
    """

    def __init__(
        self,
        grid: Grid,
        count: int,
        *,
        quorum: float = 1.0,
        timeout: float = 600.0,
        at_once: int = 16,
    ) -> None:
        check_count("count", count)
        check_count("at_once", at_once)
        check_number("quorum", quorum, low=1e-9, high=1.0)
        check_number("timeout", timeout)
        super().__init__(range(count))
        self.grid, self.quorum, self.timeout, self.at_once = grid, quorum, timeout, at_once
        self._numbers: dict[int, int] = {}  # by node id, which changes when a SuperNode restarts
        self._waited = False

    def nodes(self) -> dict[int, int]:
        """The node id of each connected client. The first call waits for all of them."""
        deadline = time.monotonic() + (0 if self._waited else self.timeout)
        while True:
            online = list(self.grid.get_node_ids())
            hellos = [
                self._message(node, wire.HELLO, RecordDict({wire.KEY: ConfigRecord()}))
                for node in online
                if node not in self._numbers
            ]
            for reply in self.grid.send_and_receive(hellos, timeout=self.timeout) if hellos else ():
                if not reply.has_error():
                    self._numbers[reply.metadata.src_node_id] = int(
                        reply.content[wire.KEY]["number"]
                    )
            # A restarted client's old node lingers for a while; the newer one comes later here.
            found = {number: node for node, number in self._numbers.items() if node in online}
            if set(self.ids) <= found.keys() or time.monotonic() >= deadline:
                self._waited = True
                return found
            time.sleep(1)

    def _message(self, node: int, action: str, content: RecordDict) -> Message:
        return Message(
            content, dst_node_id=node, message_type=f"query.{action}", ttl=max(self.timeout, 1.0)
        )

    def _exchange(
        self, request: Request, model: nn.Module, who: Sequence[int]
    ) -> Iterator[tuple[int, Summary | str]]:
        like, nodes = anchor(model), self.nodes()
        trigger = (
            self.trigger if self.trigger is None or wire.is_ours(self.trigger) else wire.CLIENTS_OWN
        )
        sent = {
            "request": request,
            "model": describe(model, {}),
            "trigger": trigger,
            "float32": like.dtype == torch.float32,
        }
        record = wire.pack(sent)
        for start in range(0, len(who), self.at_once):
            wave = who[start : start + self.at_once]
            messages = [
                self._message(
                    nodes[i],
                    wire.ANSWER,
                    RecordDict({wire.KEY: record, "dropped": wire.pack(self.dropped.get(i, []))}),
                )
                for i in wave
                if i in nodes
            ]
            found = self.grid.send_and_receive(messages, timeout=self.timeout) if messages else ()
            replies = {reply.metadata.src_node_id: reply for reply in found}
            for index in wave:  # in order, so that sums round as they do in one process
                yield (
                    index,
                    _read(replies.pop(nodes[index], None), like.device)
                    if index in nodes
                    else "is not connected",
                )


def _read(reply: Message | None, device: torch.device) -> Summary | str:
    if reply is None:
        return "did not answer in time"
    if reply.has_error():
        return f"failed: {reply.error.reason}"
    try:
        summary = wire.unpack_tensors(reply.content[wire.KEY])
    except Exception as error:  # safetensors raises a bare Exception
        return f"sent an unreadable reply ({error})"
    # Counts stay on the CPU, as they do in one process; only what meets the model follows it.
    return {
        key: x.to(device) if key.startswith(("update/", "site/")) else x
        for key, x in summary.items()
    }
