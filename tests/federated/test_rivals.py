import pytest
import torch

import fastforget as ff
from fastforget import baselines
from fastforget.core.weights import digests
from tests.conftest import overfit
from tests.federated.conftest import TRIGGER
from tests.measures import accuracy, scores

GENTLE = ff.Sgd(lr=0.02, batch_size=64)
FEDERATED = {
    "retrain": baselines.Retrain(rounds=3),
    "finetune": baselines.FineTune(3, ff.Sgd(lr=0.1, weight_decay=0.01)),
    "fedcdp": baselines.FedCDP(0.3, 1),
    "fedrecovery": baselines.FedRecovery(scale=5),
    "ferrari": baselines.Ferrari(1e-4, 4, mask=TRIGGER.mask(torch.ones(1, 1, 14, 14))),
    "goldfish": baselines.Goldfish(3),
    "pgd": baselines.PGD(rounds=1),
    "salun": baselines.SalUn(GENTLE, rounds=2),
    "ssd": baselines.SSD(alpha=2),
    "neggrad+": baselines.NegGradPlus(0.85, GENTLE),
    "fedosd": baselines.FedOSD(4, 1, ff.Sgd(lr=0.05, batch_size=200, momentum=0)),
}


@pytest.mark.parametrize("name", [*baselines.RIVALS, "confuse"])
def test_each_rival_weakens_a_backdoor(fed, small, name):
    def target_margin(model):
        logits = model(TRIGGER(small[2].inputs)).detach()
        return (logits[:, 0] - logits[:, 1:].logsumexp(1)).mean()

    original = fed.model
    result = fed.forget(clients=[0], method=FEDERATED.get(name, name))
    assert result.report.facts["method"] == name
    assert target_margin(result.model) < 0.9 * target_margin(original)


def test_retraining_keeps_nothing_of_the_old_weights(fed, memorised):
    twin = fed.fork()
    twin.adopt({name: x * 2 for name, x in fed.model.state_dict().items()}, rounds=0)
    first, second = (f.forget(clients=[0], method=baselines.Retrain(1)).model for f in (fed, twin))
    assert digests(first) == digests(second)
    own = baselines.Retrain(
        train=lambda data: overfit(*torch.utils.data.default_collate(list(data)))
    )
    assert (
        accuracy(
            ff.forget(memorised.model, memorised.forget, memorised.retain, method=own).model,
            memorised.forget,
        )
        < 80
    )


def test_fedrecovery_after_one_round_is_the_round_without_the_client(memorised):
    clients = [memorised.test.take(slice(start, start + 100)) for start in (0, 100, 200)]
    fed = ff.Federation(memorised.model, clients, batch_size=100, history=[2])
    fed.train(1)
    expected = ff.Federation(memorised.model, clients[:2], batch_size=100).train(1).state_dict()
    for method in ("fedrecovery", baselines.PGD(stop_at=1.0, rounds=0)):
        torch.testing.assert_close(
            fed.fork().forget(clients=2, method=method).model.state_dict(), expected
        )


def test_rivals_serve_remove_trigger_too(fed, small):
    result = ff.remove_trigger(
        fed.model, iter([small[1]]), TRIGGER, method=baselines.SalUn(GENTLE, rounds=3)
    )
    assert scores(result.model, small[2], TRIGGER).attack < 50
    assert result.report.value("triggered inputs given the target class", "original") > 90


def test_compare_gives_one_table(fed, small):
    def job(method):
        return fed.fork().forget(clients=[0], method=method)

    methods = {
        "auto": "auto",
        "[b]slow": baselines.FineTune(1),
        "ferrari": "ferrari",
        "retrain": baselines.Retrain(4),
    }
    table = ff.compare(job, methods, small[2], original=fed.model, trigger=TRIGGER, variants=False)
    gaps = {name: report.gap for name, report in table.reports.items()}
    assert gaps["retrain"] == 0 and gaps["auto"] < 6 and gaps["[b]slow"] > 30
    assert "[b]slow" in str(table) and "mask=" in table.errors["ferrari"]
