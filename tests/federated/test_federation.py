import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastforget as ff
from fastforget.core.weights import digests
from fastforget.experiments import models
from fastforget.federated import local
from tests.conftest import census
from tests.confuse.test_forget import changed
from tests.federated.conftest import TRIGGER, network, poisoned_clients
from tests.measures import accuracy, assert_backdoor_removed, scores, snapshot


@pytest.mark.parametrize("weights", [None, [3.0, 1.0]])
def test_a_round_is_the_weighted_mean_of_local_models(weights):
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 2))
    model[2].weight = model[0].weight
    clients, before = [census(10), census(30)], snapshot(model)
    fed = ff.Federation(model, clients, lr=0.1, batch_size=64, weights=weights)
    found = fed.train(1).state_dict()
    states = []
    for inputs, labels in clients:
        own = copy.deepcopy(model)
        F.cross_entropy(own(inputs), labels).backward()
        torch.optim.SGD(own.parameters(), 0.1).step()
        states.append(own.state_dict())
    share = 0.75 if weights else 0.25
    for name, value in found.items():
        torch.testing.assert_close(
            value, (share * states[0][name] + (1 - share) * states[1][name]).to(value.dtype)
        )
    assert found["1.num_batches_tracked"].dtype == torch.int64 and snapshot(model) == before
    assert fed.rounds == 1 and fed.bytes_sent == pytest.approx(4 * 4 * 87, rel=0.1)


def test_seeds_decide_the_result_and_the_sampling():
    model, clients = nn.Sequential(nn.Dropout(), models.mlp(6)), [census(50) for _ in range(10)]
    runs = [ff.Federation(model, clients, participation=0.3, seed=seed) for seed in (1, 1, 2)]
    state = torch.get_rng_state()
    first, again, other = (digests(fed.train(2)) for fed in runs)
    assert first == again != other and torch.equal(state, torch.get_rng_state())
    everyone = ff.Federation(model, clients)
    everyone.train(2)
    assert runs[0].bytes_sent == pytest.approx(0.3 * everyone.bytes_sent)


def test_partitions():
    labels = torch.arange(3000) % 10
    even, uneven = ff.partition.iid(3000, 20), ff.partition.dirichlet(labels, 20, 0.1)
    for parts in (even, uneven):
        assert len(parts) == 20 and min(map(len, parts)) > 0
        assert torch.equal(torch.cat(parts).sort().values, torch.arange(3000))
    top_shares = [
        sum(labels[p].bincount().max() / len(p) for p in parts) / 20 for parts in (even, uneven)
    ]
    assert top_shares[0] < 0.2 and top_shares[1] > 0.5


def test_an_interrupted_run_resumes_from_its_last_round(tmp_path, monkeypatch):
    clients, model = [census(50) for _ in range(3)], models.mlp(6)
    expected = digests(ff.Federation(model, clients).train(5))
    exchange = local.LocalClients._exchange

    def interrupted(self, request, *arguments):
        for answer in exchange(self, request, *arguments):
            yield answer
            if request.round == 3:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(local.LocalClients, "_exchange", interrupted)
        ff.Federation(model, clients, checkpoint=tmp_path).train(5)
    resumed = ff.Federation(models.mlp(6), clients, checkpoint=tmp_path)
    assert resumed.rounds == 3
    assert digests(resumed.train(5)) == expected and resumed.rounds == 5
    with pytest.raises(ValueError, match="3 clients, not 2"):
        ff.Federation(model, clients[:2], checkpoint=tmp_path)


def test_a_non_finite_update_is_refused_by_name():
    clients = [census(40) for _ in range(3)]
    clients[2].inputs[5, 1] = torch.nan
    fed = ff.Federation(models.mlp(6), clients)
    before = digests(fed.model)
    with pytest.raises(ff.ClientError, match="client 2 gave a NaN"):
        fed.train(1)
    assert digests(fed.model) == before and fed.rounds == 0


def test_a_poisoning_client_is_forgotten_in_three_rounds_and_stays_so(fed, small):
    original = fed.model
    result = fed.forget(clients=[0])
    assert_backdoor_removed(original, result.model, small[2], TRIGGER)
    assert result.report.facts["rounds"] == 3 and fed.clients == [1, 2, 3, 4]
    assert digests(fed.model) == digests(result.model)
    assert scores(fed.train(2), small[2], TRIGGER).attack < 12


def test_several_requests_in_a_row(fed, small):
    original = fed.model
    fed.forget(samples={0: range(800)})
    fed.forget(clients=3, holdout=small[1])
    fed.forget(samples={1: [5, 6], 2: torch.arange(100)})
    assert scores(fed.model, small[2], TRIGGER).attack < 12
    assert accuracy(fed.model, small[2]) > accuracy(original, small[2]) - 2
    assert {client: len(gone) for client, gone in fed.state.dropped.items()} == {
        0: 800,
        1: 2,
        2: 100,
    }


def test_a_removed_trigger_stays_removed_through_training_and_a_restart(fed, small, tmp_path):
    fed.checkpoint, original = tmp_path, fed.model
    result = fed.remove_trigger(TRIGGER)
    assert_backdoor_removed(original, result.model, small[2], TRIGGER)
    assert result.report.facts["rounds"] == 2
    assert scores(fed.train(1), small[2], TRIGGER).attack < 8
    clients = poisoned_clients(small[0], 5)
    with pytest.raises(ValueError, match="the backdoor would return"):
        ff.Federation(network(), clients, checkpoint=tmp_path)
    resumed = ff.Federation(network(), clients, checkpoint=tmp_path, triggers=[TRIGGER])
    assert scores(resumed.model, small[2], TRIGGER).attack < 8


def test_with_the_layer_given_one_exchange_gives_the_central_result(fed, small):
    clients = poisoned_clients(small[0], 5)
    central = ff.remove_trigger(
        fed.model, clients, TRIGGER, layer="8", method=ff.Restore(check=False)
    )
    result = fed.remove_trigger(TRIGGER, layer="8")
    assert result.report.facts["rounds"] == 1 and "not verified" in result.report.verdict
    x = TRIGGER(small[2].inputs[:100])
    torch.testing.assert_close(result.model(x), central.model(x), atol=1e-2, rtol=0)


@pytest.mark.parametrize("first", [nn.Identity(), nn.BatchNorm1d(6)])
@pytest.mark.parametrize("method", ["auto", "leace", "confuse"])
def test_columns_stay_forgotten_through_training_and_a_restart(first, method, tmp_path):
    model, clients, x = (
        nn.Sequential(first, models.mlp(6)),
        [census(300) for _ in range(3)],
        census(50).inputs,
    )
    fed = ff.Federation(model, clients, checkpoint=tmp_path)
    fed.train(2)
    fed.forget(columns=[0], method=method)
    assert changed(fed.model, x, 0) == (method == "confuse")
    assert not changed(fed.train(1), x, 0)
    fed.forget(columns=[4])
    resumed = ff.Federation(model, clients, checkpoint=tmp_path).train(1)
    assert not changed(resumed, x, 0) and not changed(resumed, x, 4) and changed(resumed, x, 2)


@pytest.mark.parametrize(
    ("request_", "error", "message"),
    [
        ({}, ValueError, "exactly one"),
        ({"clients": [0], "columns": [1]}, ValueError, "exactly one"),
        ({"clients": [5]}, ValueError, "clients holds 5"),
        ({"clients": []}, ValueError, "nothing to forget"),
        ({"clients": range(5)}, ValueError, "nothing to retain"),
        ({"samples": {1: [800]}}, ValueError, r"samples\[1\] holds 800"),
        ({"samples": {1: []}}, ValueError, "nothing to forget"),
        ({"samples": [1, 2]}, TypeError, "must map"),
        (
            {"samples": {0: range(1600), **dict.fromkeys(range(1, 5), range(800))}},
            ValueError,
            "left to retain",
        ),
        ({"clients": [1], "method": "pgd"}, ValueError, "history"),
        ({"clients": [0], "method": "unknown"}, ValueError, "method must be"),
    ],
)
def test_a_bad_request_leaves_the_federation_as_it_was(fed, request_, error, message):
    state = fed.state
    with pytest.raises(error, match=message):
        fed.forget(**request_)
    assert fed.state is state and fed.model is state.model and fed.clients == [0, 1, 2, 3, 4]
