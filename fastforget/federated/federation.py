"""FedAvg over any clients, with unlearning on request."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastforget.confuse.columns import refolded
from fastforget.core.cohort import ClientError, Cohort
from fastforget.core.columns import read_indices
from fastforget.core.edited import edits_of, fitted_edits, without_edits
from fastforget.core.fedavg import History, Trace, averaged_update, train_locally
from fastforget.core.models import private_copy
from fastforget.core.progress import progress_bar
from fastforget.core.shares import Call, Target, function_name
from fastforget.core.sources import Data
from fastforget.core.task import Past, Task
from fastforget.core.training import Sgd
from fastforget.core.updates import moved
from fastforget.core.weights import digests, plain_weights
from fastforget.evidence.report import Report
from fastforget.federated.local import LocalClients
from fastforget.federated.state import MANIFEST, Folder, State, load_state, save_state
from fastforget.instant.doubts import NoBackdoorFound
from fastforget.jobs.forget import check_unseen, checked
from fastforget.jobs.trigger import check_arguments, remove_known
from fastforget.jobs.unlearn import unlearn
from fastforget.ops.checks import check_count, check_number
from fastforget.result import Result, UnlearningFailed
from fastforget.triggers import Trigger

Indices = int | Sequence[int]


class AlreadyForgotten(ValueError):
    pass


class Federation:
    """Trains a copy of `model` by FedAvg. `clients` has one labelled data source a client.

    Each round a share `participation` of the clients trains by SGD, and their updates are averaged
    by their numbers of examples, or by `weights`. With a `checkpoint` folder, every round and
    request is saved, and a new Federation on that folder resumes; if triggers were removed, pass
    them as `triggers`. `history` lists clients whose updates FedRecovery or PGD will need.
    """

    def __init__(
        self,
        model: nn.Module,
        clients: Sequence[Data] | Cohort,
        *,
        lr: float = 0.02,
        epochs: int = 1,
        batch_size: int = 32,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        participation: float = 1.0,
        weights: Sequence[float] | None = None,
        seed: int = 0,
        checkpoint: Folder | None = None,
        triggers: Sequence[Trigger] = (),
        history: Sequence[int] = (),
        progress: bool = True,
    ) -> None:
        self._cohort = clients if isinstance(clients, Cohort) else LocalClients(clients)
        self._count = len(self._cohort.ids)
        check_number("participation", participation, low=1e-9, high=1.0)
        check_count("seed", seed, low=0)
        if weights is not None and (
            len(weights) != self._count or not all(0 < w < math.inf for w in weights)
        ):
            raise ValueError(f"weights must be {self._count} positive numbers, one a client")
        self.recipe = Sgd(epochs, lr, batch_size, momentum, weight_decay)
        self.participation, self.weights, self.seed = participation, weights, seed
        self.checkpoint, self.progress = checkpoint, progress

        traced = (
            read_indices("history", history, self._count, "the clients") if len(history) else []
        )
        state = State(
            private_copy(model), history=History({i: Trace() for i in traced}) if traced else None
        )
        if fitted_edits(state.model):
            raise ValueError(
                "training would spoil the model's edit; start from ff.remove_edits(model)"
            )
        if checkpoint is not None and (Path(checkpoint) / MANIFEST).exists():
            state, self._cohort.bytes = load_state(checkpoint, state, self._count)
        if len(triggers) < state.triggers:
            raise ValueError(
                f"{state.triggers} trigger(s) had been removed from the model in {checkpoint}; "
                "pass them as triggers=[...], or the backdoor would return"
            )
        self._triggers: list[tuple[Trigger, Any, str]] = [(t, "auto", "auto") for t in triggers]
        self._state = dataclasses.replace(state, triggers=len(triggers))
        self._published: nn.Module | None = None
        self._enrol(state)
        if checkpoint is not None and not (Path(checkpoint) / MANIFEST).exists():
            self._commit(self._state)  # a bad folder fails now, and not after the first round

    @property
    def model(self) -> nn.Module:
        """The global model. Removed triggers are removed again from new weights, on first use."""
        if self._published is None:
            self._published = self._without_triggers(self._state.model)
        return self._published

    @property
    def state(self) -> State:
        """What has been trained and forgotten so far."""
        return self._state

    @property
    def triggers(self) -> list[Trigger]:
        """Those that have been removed."""
        return [trigger for trigger, _, _ in self._triggers]

    @property
    def clients(self) -> list[int]:
        """The numbers of the clients that remain. A client keeps its number for good."""
        return list(self._cohort.ids)

    @property
    def rounds(self) -> int:
        """Rounds of training so far. Each result's report counts the rounds of its request."""
        return self._state.round

    @property
    def bytes_sent(self) -> int:
        """In both directions, for training and for requests."""
        return self._cohort.bytes

    @torch.inference_mode(False)
    def train(self, rounds: int) -> nn.Module:
        """Train for this many more rounds, or finish an interrupted call for that many."""
        check_count("rounds", rounds, low=0)
        first, last = self._state.run
        if not (self.rounds < last and rounds == last - first):
            first, last = self.rounds, self.rounds + rounds
        with progress_bar("FedAvg", show=self.progress) as update:
            while self.rounds < last:
                self._commit(dataclasses.replace(self._next_round(), run=(first, last)))
                update((self.rounds - first) / rounds)
        return self.model

    def adopt(self, weights: Mapping[str, torch.Tensor], rounds: int = 1) -> None:
        """Go on from a state_dict that something else trained for this many rounds."""
        model = private_copy(self._state.model)
        for name, own in plain_weights(model).items():
            if (
                weights[name].shape != own.shape
                or not (weights[name].isfinite() | (weights[name] == own)).all()
            ):
                raise ClientError(f"the trained weights have a NaN or the wrong shape in {name}")
            own.copy_(weights[name] if own.is_floating_point() else weights[name].round())
        model = refolded(model, self._state.erasure)
        self._commit(dataclasses.replace(self._state, model=model, round=self.rounds + rounds))

    def fork(self) -> "Federation":
        """An independent federation in the same state, without a checkpoint, for trying methods."""
        twin = copy.copy(self)
        twin._cohort, twin._triggers, twin.checkpoint = (
            copy.copy(self._cohort),
            [*self._triggers],
            None,
        )
        return twin

    def _next_round(self) -> State:
        state, ids = self._state, self._cohort.ids
        generator = torch.Generator().manual_seed(hash((self.seed, state.round)) % 2**63)
        drawn = torch.randperm(len(ids), generator=generator)[
            : max(1, round(self.participation * len(ids)))
        ]
        arguments = {"recipe": self.recipe}
        request = Call(
            function_name(train_locally), arguments, Target(), self.seed, state.round, state.erasure
        )
        history, who = copy.deepcopy(state.history), [ids[i] for i in sorted(drawn.tolist())]
        update, _ = averaged_update(state.model, self._cohort, request, who, self.weights, history)
        model = refolded(moved(state.model, update), state.erasure)
        return dataclasses.replace(state, model=model, round=state.round + 1, history=history)

    @torch.inference_mode(False)
    def forget(
        self,
        *,
        clients: Indices | None = None,
        samples: Mapping[int, Indices] | None = None,
        columns: Indices | None = None,
        holdout: Data | None = None,
        method: Any = "auto",
    ) -> Result:
        """Forget whole `clients`, `samples` of clients (by position in their data), or `columns`.

        The federation drops that data and goes on from the result, or stays as it was if this
        raises. `holdout` is labelled data that no client trained on.
        """
        target, state = self._target(clients, samples, columns), self._state
        holdout = None if holdout is None else checked(holdout, "holdout")
        if holdout is not None and isinstance(self._cohort, LocalClients):
            check_unseen(holdout, self._cohort.data)
        if target.columns and state.erasure is not None and edits_of(state.model):
            # One erasure will stand for the old columns and the new.
            state = dataclasses.replace(state, model=without_edits(state.model))
        past = Past(self.recipe, state.round, state.history)
        task = Task(state.model, self._cohort, target, holdout, past, state.erasure, self.seed)
        kind = "clients" if target.clients else "samples" if target.samples else "columns"
        with self._cohort.requiring([*target.clients, *target.samples]), self._metered() as reports:
            result, erasure = unlearn(task, method, f"Forgetting {kind}")
            reports.append(result.report)

        dropped = {
            i: sorted({*state.dropped.get(i, ()), *target.samples.get(i, ())})
            for i in {*state.dropped, *target.samples}
        }
        state = dataclasses.replace(
            state,
            model=private_copy(result.model)
            if target.columns
            else refolded(result.model, state.erasure),
            gone=(*state.gone, *target.clients),
            dropped=dropped,
            columns=tuple(target.columns) or state.columns,
            erasure=erasure or state.erasure,
        )
        base = digests(self.model)
        with self._enrolled(state):
            published = self._without_triggers(state.model)
            self._commit(state, published)
        return dataclasses.replace(result, model=private_copy(published), base=base)

    @torch.inference_mode(False)
    def remove_trigger(
        self, trigger: Trigger, *, method: Any = "auto", layer: str = "auto"
    ) -> Result:
        """Remove a backdoor with the clients' summaries. It stays removed after more training."""
        if trigger is None:
            raise TypeError("trigger must map a batch to a batch, got None")
        check_arguments(trigger, layer)
        model = self.model  # fitting earlier triggers again is no part of this request
        with self._cohort.using(trigger), self._metered() as reports:
            result = remove_known(model, self._cohort, method, layer, federated=True)
            reports.append(result.report)
        self._commit(
            dataclasses.replace(self._state, triggers=len(self._triggers) + 1),
            private_copy(result.model),
        )
        self._triggers.append((trigger, method, layer))
        return result

    def _without_triggers(self, model: nn.Module) -> nn.Module:
        for trigger, method, layer in self._triggers:
            with self._cohort.using(trigger):
                try:
                    model = remove_known(model, self._cohort, method, layer, federated=True).model
                except NoBackdoorFound:  # it has faded, but perhaps not to nothing
                    faint = remove_known(model, self._cohort, "restore", layer, federated=True)
                    attack = faint.report.figures["attack success"]
                    model = (
                        faint.model
                        if attack["unlearned"].value < attack["original"].value - 1
                        else model
                    )
        return model

    def _target(
        self,
        clients: Indices | None,
        samples: Mapping[int, Indices] | None,
        columns: Indices | None,
    ) -> Target:
        if sum(request is not None for request in (clients, samples, columns)) != 1:
            raise ValueError("pass exactly one of clients, samples and columns")
        if columns is not None:
            chosen = read_indices("columns", columns, math.inf, "a column")
            return Target(columns=sorted({*chosen, *self._state.columns}))
        if samples is not None and not isinstance(samples, Mapping):
            raise TypeError("samples must map a client's number to positions in its data")
        name = "clients" if samples is None else "samples"
        ids = read_indices(
            name, clients if samples is None else list(samples), self._count, "the clients"
        )
        gone, ids = (
            [i for i in ids if i in self._state.gone],
            [i for i in ids if i not in self._state.gone],
        )
        if not ids:
            raise AlreadyForgotten(f"client {gone[0]} has been forgotten already")
        if samples is None:
            if len(ids) == len(self._cohort.ids):
                raise ValueError("forgetting every client would leave nothing to retain")
            return Target(clients=ids)
        found = {}
        for index, positions in ((i, x) for i, x in samples.items() if int(i) in ids):
            size = self._cohort.size(int(index))
            chosen = read_indices(f"samples[{index}]", positions, size, "its examples")
            found[int(index)] = sorted(set(chosen) - set(self._state.dropped.get(int(index), ())))
        if not any(found.values()):
            raise AlreadyForgotten("these samples have been forgotten already")
        return Target(samples={index: chosen for index, chosen in found.items() if chosen})

    @contextlib.contextmanager
    def _metered(self) -> Iterator[list[Report]]:
        """Adds the block's traffic to the reports that it lists, or to that of its failure."""
        cohort, reports = self._cohort, list[Report]()
        rounds, sent, absences = cohort.rounds, cohort.bytes, len(cohort.absences)
        try:
            yield reports
        except UnlearningFailed as failure:
            reports.append(failure.report)
            raise
        finally:
            for report in reports:
                report.notes += cohort.absences[absences:]
                report.facts |= {"rounds": cohort.rounds - rounds, "bytes": cohort.bytes - sent}

    def _enrol(self, state: State) -> None:
        self._cohort.ids = [index for index in range(self._count) if index not in state.gone]
        self._cohort.dropped = state.dropped

    @contextlib.contextmanager
    def _enrolled(self, state: State) -> Iterator[None]:
        """The clients are those of `state` in the block, and of the committed one after it."""
        self._enrol(state)
        try:
            yield
        finally:
            self._enrol(self._state)

    def _commit(self, state: State, published: nn.Module | None = None) -> None:
        if self.checkpoint is not None:
            save_state(self.checkpoint, state, self._count, self._cohort.bytes)
        self._state, self._published = state, published
