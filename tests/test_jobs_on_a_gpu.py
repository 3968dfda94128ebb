"""Every job and method with the model on a GPU, and the data there or on the CPU."""

import copy
import os

import pytest
import torch

import fastforget as ff
from fastforget import baselines
from fastforget.core.batches import Batch
from tests.conftest import noisy_blobs, overfit
from tests.federated.conftest import TRIGGER, network, poisoned_clients
from tests.federated.test_rivals import FEDERATED

GPU = os.environ.get("DEVICE", "cuda")  # `DEVICE=cpu .ci/gpu` rehearses these tests
pytestmark = pytest.mark.skipif(GPU == "cuda" and not torch.cuda.is_available(), reason="no GPU")


def moved(model):
    return copy.deepcopy(model).to(GPU)


def placed(data, device):
    return tuple(x.to(device) for x in data)


@pytest.mark.parametrize("data_on", sorted({"cpu", GPU}))
def test_trigger_removal(backdoor, fashion, data_on, tmp_path):
    model, trigger = moved(backdoor.model), backdoor.trigger
    data, test = placed(fashion.calibration, data_on), placed(fashion.test, data_on)
    results = [
        ff.remove_trigger(model, data, trigger, method=ff.Restore(gated=True)),
        ff.remove_trigger(model, data, trigger),
        ff.remove_trigger(model, data, suspects=trigger(test[0][:50])),
        ff.remove_trigger(model, data),
    ]
    reports = [ff.audit(r, test, trigger=trigger, original=model, target=0) for r in results]
    assert reports[0].passed and reports[1].passed
    assert all(report.value("attack success") < 8 for report in reports)
    assert ff.detect(results[0].model, trigger(test[0])).flagged.float().mean() > 0.9
    results[0].save(tmp_path / "repair")
    for base in (model, backdoor.model):
        loaded = ff.load(tmp_path / "repair", base)
        assert ff.audit(loaded, test, trigger=trigger, target=0).value("attack success") < 8


@pytest.mark.parametrize("settings", [{"alpha": 0.95}, {"perturbation": "patch_swap"}])
def test_instantforget_does_what_it_does_on_the_cpu(backdoor, fashion, settings):
    method, rates = ff.InstantForget(rank=2, samples=4, **settings), []
    for model in (backdoor.model, moved(backdoor.model)):
        result = ff.remove_trigger(model, fashion.calibration, backdoor.trigger, method=method)
        report = ff.audit(result, fashion.test, trigger=backdoor.trigger, target=0, variants=False)
        rates.append([report.value("attack success"), report.value("clean accuracy")])
    assert rates[1] == pytest.approx(rates[0], abs=4)


@pytest.mark.parametrize("data_on", sorted({"cpu", GPU}))
def test_samples_classes_and_columns(memorised, tabular, data_on):
    model = moved(memorised.model)
    forget, retain, holdout, test = (placed(part, data_on) for part in memorised[2:])
    result = ff.forget(model, forget, retain, holdout=holdout)
    shadows = ff.train_shadows(
        lambda data: moved(overfit(*torch.utils.data.default_collate(list(data)))),
        noisy_blobs(600),
        2,
    )
    report = ff.audit(
        result, test, forget=forget, retain=retain, original=model, shadows=shadows, durability=True
    )
    assert report.value("loss attack AUC") < 56 < report.value("loss attack AUC", "original")
    result = ff.forget_class(model, retain, 1)
    assert ff.audit(result, test, classes=1).value("forgotten class accuracy") < 3

    model, train, test = moved(tabular[0]), *(placed(part, data_on) for part in tabular[1:])
    for method in ("auto", "leace"):
        report = ff.audit(ff.forget_feature(model, train, 0, method=method), test, columns=0)
        assert report.value("predictions that flip with the feature") == 0
    for method in ("confuse", "ferrari", "finetune", "retrain"):
        result = ff.forget_feature(model, train, 0, method=method)
        assert ff.audit(result, test).value("clean accuracy") > 50


def test_every_method_weakens_a_clients_backdoor(fashion, tmp_path):
    train, test = (type(d)(torch.nn.functional.avg_pool2d(d[0], 2), d[1]) for d in fashion[::2])
    clients, triggered = poisoned_clients(train, 5), TRIGGER(test.inputs).to(GPU)
    fed = ff.Federation(moved(network()), clients, lr=0.03, history=[0], checkpoint=tmp_path)
    fed.train(8)

    def target_margin(model):
        logits = model(triggered).detach()
        return float((logits[:, 0] - logits[:, 1:].logsumexp(1)).mean())

    margins = {"remove_trigger": target_margin(fed.fork().remove_trigger(TRIGGER).model)}
    for name in ["auto", "confuse", *baselines.RIVALS]:
        result = fed.fork().forget(clients=[0], method=FEDERATED.get(name, name))
        margins[name] = target_margin(result.model)
    assert max(margins.values()) < 0.9 * target_margin(fed.model), margins
    resumed = ff.Federation(moved(network()), clients, lr=0.03, history=[0], checkpoint=tmp_path)
    torch.testing.assert_close(resumed.model.state_dict(), fed.model.state_dict())


def test_an_example_has_one_digest_on_every_device():
    images = torch.rand(4, 3, 100, 100)
    assert torch.equal(Batch(images.to(GPU)).digests(), Batch(images).digests())
