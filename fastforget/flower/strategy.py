"""A strategy that wraps an app's own, and adds unlearning requests to it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy
from flwr.serverapp.strategy import Result as TrainingResult
from torch import Tensor, nn

from fastforget import storage
from fastforget.core.cohort import ClientError
from fastforget.core.models import private_copy
from fastforget.core.sources import Data
from fastforget.core.weights import digests, plain_weights
from fastforget.evidence.report import Report
from fastforget.federated.federation import AlreadyForgotten, Federation
from fastforget.flower import wire
from fastforget.flower.grid import FlowerClients
from fastforget.result import Result, UnlearningFailed
from fastforget.triggers import Trigger

_JOURNAL = "request.json"


def _as_arrays(weights: dict[str, Tensor]) -> ArrayRecord:
    # NumPy, and so an ArrayRecord, has no bfloat16.
    return ArrayRecord(
        {
            name: x.float() if x.element_size() == 2 and x.is_floating_point() else x
            for name, x in weights.items()
        }
    )


def _same(a: Trigger, b: Trigger) -> bool:
    if not (wire.is_ours(a) and wire.is_ours(b)):
        return a is b
    first, second = wire.pack(a), wire.pack(b)
    return all(first[part].data == second[part].data for part in first)


class Unlearning(Strategy):
    """Trains with `strategy` (FedAvg by default), leaving out whatever has been forgotten.

    With a `checkpoint` folder the model, what it has forgotten and any unfinished request outlive
    the server. `quorum` and `timeout` are those of `FlowerClients`; other keywords go to
    `ff.Federation`, which is `self.federation`.
    """

    def __init__(
        self,
        grid: Grid,
        model: nn.Module,
        clients: int,
        strategy: Strategy | None = None,
        *,
        checkpoint: storage.Folder | None = None,
        quorum: float = 1.0,
        timeout: float = 600.0,
        triggers: Sequence[Trigger] = (),
        **options: Any,
    ) -> None:
        self.strategy, self.checkpoint = strategy or FedAvg(), checkpoint
        self._clients = FlowerClients(grid, clients, quorum=quorum, timeout=timeout)
        self.federation = Federation(
            model, self._clients, checkpoint=checkpoint, triggers=triggers, **options
        )

    @property
    def model(self) -> nn.Module:
        return self.federation.model

    def forget(self, *, holdout: Data | None = None, **request: Any) -> Result:
        """As `Federation.forget`, except that repeating a request changes nothing."""
        with self._journalled(request):
            try:
                return self.federation.forget(holdout=holdout, **request)
            except AlreadyForgotten as error:
                return self._unchanged(str(error))

    def remove_trigger(self, trigger: Trigger, **options: Any) -> Result:
        """As `Federation.remove_trigger`, except that repeating a request changes nothing."""
        with self._journalled(
            {"trigger": trigger if wire.is_ours(trigger) else wire.CLIENTS_OWN} | options
        ):
            if any(_same(trigger, other) for other in self.federation.triggers):
                return self._unchanged("this trigger has been removed already")
            return self.federation.remove_trigger(trigger, **options)

    @contextlib.contextmanager
    def _journalled(self, request: dict[str, Any]) -> Iterator[None]:
        """The request stays on record only if another try might finish it."""
        self._write_journal(request)
        try:
            yield
        except (TypeError, ValueError, UnlearningFailed) as error:
            self._write_journal(request if isinstance(error, ClientError) else None)
            raise
        self._write_journal(None)

    def resume(
        self, *, holdout: Data | None = None, trigger: Trigger | None = None
    ) -> Result | None:
        """Finish the request that a stopped server left, if there is one."""
        if self.checkpoint is None or not (Path(self.checkpoint) / _JOURNAL).exists():
            return None
        manifest, tensors = storage.read(self.checkpoint, _JOURNAL)
        request = wire.unflatten(manifest["request"], tensors)
        if request is None:
            return None
        if "trigger" not in request:
            return self.forget(holdout=holdout, **request)
        saved = request.pop("trigger")
        if saved == wire.CLIENTS_OWN and trigger is None:
            raise ValueError("the unfinished request has a custom trigger; pass it to resume")
        return self.remove_trigger(trigger or saved, **request)

    def _write_journal(self, request: dict[str, Any] | None) -> None:
        if self.checkpoint is not None:
            tensors: dict[str, Tensor] = {}
            storage.write(
                self.checkpoint, _JOURNAL, {"request": wire.flatten(request, tensors)}, tensors
            )

    def _unchanged(self, why: str) -> Result:
        return Result(
            private_copy(self.model), Report("Nothing to do", notes=[why]), digests(self.model)
        )

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord | None = None, *args: Any, **kwargs: Any
    ) -> TrainingResult:
        """`initial_arrays` count only at the very start: they must not undo an earlier request."""
        state = self.federation.state
        if initial_arrays is not None and not (
            state.round or state.gone or state.dropped or state.columns
        ):
            self.federation.adopt(initial_arrays.to_torch_state_dict(), rounds=0)
        self._clients.nodes()
        result = super().start(
            grid, _as_arrays(plain_weights(self.federation.state.model)), *args, **kwargs
        )
        result.arrays = _as_arrays(self.model.state_dict())
        return result

    def _for_remaining(self, messages: Iterable[Message]) -> list[Message]:
        state, found = self.federation.state, []
        numbers = {node: number for number, node in self._clients.nodes().items()}
        for message in messages:
            node, kind = message.metadata.dst_node_id, message.metadata.message_type
            if numbers.get(node) in self._clients.ids:
                forgotten = wire.pack((state.dropped.get(numbers[node], []), state.erasure))
                content = RecordDict({**message.content, wire.KEY: forgotten})
                found.append(Message(content, dst_node_id=node, message_type=kind))
        return found

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._for_remaining(
            self.strategy.configure_train(server_round, arrays, config, grid)
        )

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._for_remaining(
            self.strategy.configure_evaluate(server_round, arrays, config, grid)
        )

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        arrays, metrics = self.strategy.aggregate_train(server_round, replies)
        if arrays is None:
            return None, metrics
        self.federation.adopt(arrays.to_torch_state_dict())
        return _as_arrays(plain_weights(self.federation.state.model)), metrics

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.strategy.summary()
