"""The real handlers and messages, on a grid in this process whose faults the tests choose."""

import pytest
import torch

import fastforget as ff
from fastforget.core.weights import digests
from fastforget.experiments import models
from tests.conftest import census
from tests.confuse.test_forget import changed
from tests.federated.conftest import TRIGGER, network, poisoned_clients, small, trained_federation  # noqa: F401
from tests.measures import scores

pytest.importorskip("flwr")
pytestmark = pytest.mark.flower

from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict  # noqa: E402
from flwr.clientapp import ClientApp  # noqa: E402
from flwr.serverapp.strategy import FedAvg  # noqa: E402
from flwr.supercore.task_identity import TaskIdentity  # noqa: E402

from fastforget import flower  # noqa: E402
from fastforget.flower import wire  # noqa: E402


class Grid:
    def __init__(self, make_model, data):
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        self.app, self.data, self.faults, self.replies = ClientApp(), data, {}, []
        flower.add_handlers(
            self.app, lambda _: make_model(), lambda c: data[c.node_config["partition-id"]]
        )

    def get_node_ids(self):
        return [100 + number for number in range(len(self.data))]

    def send_and_receive(self, messages, timeout=None):
        replies = []
        for message in reversed(list(messages)):
            number = message.metadata.dst_node_id - 100
            reply = self.app(
                message, Context(1, 100 + number, {"partition-id": number}, RecordDict(), {})
            )
            if message.metadata.message_type.endswith(wire.ANSWER):
                self.replies.append((number, wire.unpack_tensors(reply.content[wire.KEY])))
                reply = self.faults.get(number, lambda *_: reply)(message, self.replies[-1][1])  # noqa: B023
            replies += [] if reply is None else [reply]
        return replies


def spoiled(change):
    def fault(message, summary):
        content = wire.pack_tensors(
            {key: change(x) if x.dim() else x for key, x in summary.items()}
        )
        return Message(RecordDict({wire.KEY: content}), reply_to=message)

    return fault


FAULTS = {
    "failed: killed": lambda message, _: Message(Error(2, "killed"), reply_to=message),
    "did not answer in time": lambda *_: None,
    "NaN": spoiled(lambda x: x * torch.nan),
    "the shape": spoiled(lambda x: x.flatten()[:1]),
}


@pytest.fixture
def setting(trained_federation, small):  # noqa: F811
    return Grid(network, poisoned_clients(small[0], 5)), trained_federation.model


def test_training_and_every_request_match_one_process(setting, small):  # noqa: F811
    grid, model = setting
    both = [
        ff.Federation(model, clients)
        for clients in (flower.FlowerClients(grid, 5, at_once=2), grid.data)
    ]
    for step in (
        lambda fed: fed.train(1),
        lambda fed: fed.fork().remove_trigger(TRIGGER).model,
        lambda fed: fed.fork().forget(clients=[0], method="confuse").model,
        lambda fed: fed.forget(samples={0: range(800)}, holdout=small[1]).model,
        lambda fed: fed.forget(clients=[2]).model,
    ):
        torch.testing.assert_close(*(step(fed).state_dict() for fed in both))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_client_stops_the_request_or_is_left_out_under_a_quorum(setting, small, fault):  # noqa: F811
    grid, model = setting
    for faulty, quorum in [(3, 1.0), (0, 0.1)]:  # no quorum can stand in for the leaving client
        grid.faults = {faulty: FAULTS[fault]}
        strategy = flower.Unlearning(grid, model, 5, quorum=quorum)
        with pytest.raises(ff.ClientError, match=f"client {faulty} .*{fault}"):
            strategy.forget(clients=[0])
        assert digests(strategy.model) == digests(model) and 0 in strategy.federation.clients
    grid.faults = {3: FAULTS[fault]}
    result = flower.Unlearning(grid, model, 5, quorum=0.7).forget(clients=[0])
    assert scores(result.model, small[2], TRIGGER).attack < 8
    assert any("client 3" in note for note in result.report.notes)


def test_a_request_outlives_the_server_and_repeating_it_is_harmless(setting, small, tmp_path):  # noqa: F811
    grid, model = setting

    def crash(*_):
        raise SystemExit

    grid.faults = {0: crash}
    with pytest.raises(SystemExit):
        flower.Unlearning(grid, model, 5, checkpoint=tmp_path).forget(clients=[0])
    grid.faults = {}
    result = flower.Unlearning(grid, network(), 5, checkpoint=tmp_path).resume()
    assert (
        scores(result.model, small[2], TRIGGER).attack < 8
        and scores(result.model, small[2], TRIGGER).clean > 70
    )
    third = flower.Unlearning(grid, network(), 5, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="method must be"):
        third.remove_trigger(TRIGGER, method="typo")
    assert third.resume() is None and digests(third.forget(clients=[0]).model) == digests(
        result.model
    )


def test_replies_hold_only_sums_whose_size_ignores_the_data(setting, small):  # noqa: F811
    grid, model = setting
    grid.data[3], grid.data[4] = grid.data[3].take(slice(333)), grid.data[4].take(slice(20))
    strategy = flower.Unlearning(grid, model, 5)
    strategy.federation.fork().remove_trigger(TRIGGER)
    strategy.forget(clients=[0])
    replies = {
        number: [summary for sender, summary in grid.replies if sender == number]
        for number in (2, 3, 4)
    }
    assert [{k: x.shape for k, x in s.items()} for s in replies[2]] == [
        {k: x.shape for k, x in s.items()} for s in replies[3]
    ]
    assert all(
        x.dim() == 0 for summary in replies[4] for x in summary.values()
    )  # too few: it declines


def test_an_apps_own_training_leaves_out_what_was_forgotten():
    grid, seen = Grid(lambda: models.mlp(6), [census(200) for _ in range(3)]), {}

    @grid.app.train()
    def train(message, context):
        model, number = models.mlp(6), context.node_config["partition-id"]
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        seen[number] = len(data := flower.retained(message, grid.data[number]))
        trained = ff.Federation(model, [data]).train(1)
        content = {
            "arrays": ArrayRecord(trained.state_dict()),
            "metrics": MetricRecord({"num-examples": len(data)}),
        }
        return Message(RecordDict(content), reply_to=message)

    first = models.mlp(6)
    strategy = flower.Unlearning(grid, first, 3, FedAvg(fraction_evaluate=0.0))
    strategy.start(grid, ArrayRecord(first.state_dict()), num_rounds=2)
    for request in ({"clients": [0]}, {"samples": {1: range(50)}}, {"columns": [0]}):
        strategy.forget(**request)
    seen.clear()
    strategy.start(grid, ArrayRecord(first.state_dict()), num_rounds=1)
    assert seen == {1: 150, 2: 200} and strategy.federation.rounds == 3
    assert not changed(strategy.model, grid.data[1].inputs, 0)


def test_a_message_cannot_name_a_class_of_another_library():
    with pytest.raises(ValueError, match="refusing"):
        wire.unflatten({"class": ["pathlib", "Path"], "of": {"items": []}}, {})
