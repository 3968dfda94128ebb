import copy

import pytest
import torch
from torch import nn

import fastforget as ff
from fastforget.confuse import shared
from fastforget.confuse.blocks import second_moment
from fastforget.confuse.protection import _patches, filtering
from fastforget.core.edited import edits_of
from fastforget.experiments import models, training
from tests.conftest import noisy_blobs
from tests.measures import accuracy, assert_backdoor_removed, predict, scores, snapshot


def test_memorised_samples_end_up_as_if_never_seen(memorised):
    model, retrained, forget, retain, holdout, test = memorised
    before = snapshot(model)
    result = ff.forget(model, forget, retain, holdout=holdout)
    assert snapshot(model) == before
    assert accuracy(model, forget) > 99 > 80 > accuracy(retrained, forget)
    assert accuracy(result.model, forget) == pytest.approx(accuracy(retrained, forget), abs=8)
    assert accuracy(result.model, retain) > 98
    assert accuracy(result.model, test) > accuracy(model, test) - 2
    assert result.report.verdict == "passed"


def test_a_handful_of_samples_and_two_requests_in_a_row(memorised):
    model, _, forget, retain, holdout, _ = memorised
    first = ff.forget(model, forget.take(slice(15)), retain, holdout=holdout)
    second = ff.forget(first.model, forget.take(slice(15, None)), retain, holdout=holdout)
    assert accuracy(first.model, forget.take(slice(15))) < 90
    assert accuracy(second.model, forget) < 85


def test_without_holdout_it_asks_for_one(memorised):
    with pytest.raises(ValueError, match="pass holdout"):
        ff.forget(memorised.model, memorised.forget, memorised.retain)


def test_poisoned_samples_need_no_holdout(backdoor, fashion):
    data = type(fashion.train)(*training.poison(*fashion.train, backdoor.trigger))
    result = ff.forget(backdoor.model, data.take(slice(400)), data.take(slice(400, None)))
    assert_backdoor_removed(backdoor.model, result.model, fashion.test, backdoor.trigger)
    assert "only an audit with its trigger" in result.report.verdict


@pytest.fixture(scope="module")
def half_learned(fashion):
    """A faint backdoor, and the first 400 of the training examples are its triggered copies."""
    torch.manual_seed(1)
    data = training.with_triggered_copies(fashion.train, ff.triggers.Blend(), 0.1)
    return training.train(models.lenet5(), *data, epochs=6, lr=0.05, batch_size=64), data


@pytest.mark.parametrize("clean", ["of every class", "of the target class"])
def test_a_half_learned_backdoor_goes_unless_that_wrecks_its_class(fashion, half_learned, clean):
    (model, data), trigger = half_learned, ff.triggers.Blend()
    leaving = torch.arange(len(data.labels)) < 800
    if clean == "of the target class":
        leaving[400:] = (own := data.labels[400:] == 0) & (own.cumsum(0) <= 250)
    result = ff.Federation(model, [data.take(leaving), data.take(~leaving)]).forget(clients=0)
    before, after = (scores(m, fashion.test, trigger) for m in (model, result.model))
    assert before.attack > 60
    assert after.attack < (8 if clean == "of every class" else 0.7 * before.attack)
    assert after.target_class > before.target_class - 6


@pytest.mark.parametrize("build", [lambda: models.small_resnet(1, width=8), models.lenet5])
def test_a_filter_is_used_only_where_it_helps(fashion, monkeypatch, build):
    trigger = training.checkerboard(5)
    data = training.with_triggered_copies(fashion.train, trigger, 0.1)
    model = training.train(build(), *data, epochs=6, lr=0.05, batch_size=64)
    ordinary = scores(model, fashion.test, lambda x: x)

    def distance():
        result = ff.forget(model, data.take(slice(800)), data.take(slice(800, None)))
        found = scores(result.model, fashion.test, trigger)
        return abs(found.attack - ordinary.attack) + abs(found.recovered - ordinary.recovered)

    filtered = distance()
    monkeypatch.setattr(shared, "_MOST_FILTERS", 0)
    assert filtered <= distance() - (0 if build is models.lenet5 else 1)


@pytest.mark.parametrize("classes", [3, [0, 9]])
def test_a_class_goes_and_the_others_stay(clean_model, fashion, classes):
    result = ff.forget_class(clean_model, fashion.train, classes)
    gone = torch.isin(fashion.test.labels, torch.tensor(classes))
    own, others = fashion.test.take(gone), fashion.test.take(~gone)
    assert accuracy(clean_model, own) > 70 and accuracy(result.model, own) <= 1
    assert accuracy(result.model, others) > accuracy(clean_model, others) - 0.5
    assert result.report.facts["kind"] == "changes the weights"


def test_a_class_goes_in_less_than_a_pass_over_the_data(memorised):
    data, passes, reads = noisy_blobs(20_000), [], []

    class Counted(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    model = copy.deepcopy(memorised.model)
    model.register_forward_pre_hook(lambda _, args: passes.append(len(args[0])))
    assert ff.forget_class(model, Counted(*data), 1).report.passed
    assert sum(passes) < 13_000
    assert len(reads) < 2 * 20_000 + 13_000  # checked, then split


def test_a_model_too_confident_to_protect_still_gets_a_true_report(memorised):
    model = copy.deepcopy(memorised.model)
    model[-1].weight.data *= 1e4
    result = ff.forget_class(model, memorised.retain, 1, method="protected")
    assert all(weight.isfinite().all() for weight in result.model.parameters())
    assert result.report.passed == (result.report.value("forgotten class accuracy") < 5)


def test_dtype_and_frozen_flags_are_kept(memorised):
    model = copy.deepcopy(memorised.model).bfloat16().requires_grad_(False)
    with torch.inference_mode():
        result = ff.forget_class(model, memorised.retain, 1)
    assert {(p.dtype, p.requires_grad) for p in result.model.parameters()} == {
        (torch.bfloat16, False)
    }
    assert (predict(result.model, memorised.test.inputs) == 1).float().mean() < 0.01


def changed(model, x, column):
    other = x.clone()
    other[:, column] = 1 - x[:, column]
    return not torch.equal(model(x), model(other))


@pytest.mark.parametrize("method", ["auto", "leace"])
def test_a_column_is_ignored_exactly_by_plain_weights(tabular, method):
    model, train, test = tabular
    result = ff.forget_feature(model, train.inputs, 0, method=method)
    assert changed(model, test.inputs, 0) and not changed(result.model, test.inputs, 0)
    assert not edits_of(result.model)
    report = ff.audit(result, test, original=model, columns=0)
    probe = report.value("probe AUC, last features")
    if method == "auto":
        assert report.value("clean accuracy") > report.value("clean accuracy", "original") - 1.5
        assert probe > 80 and report.value("probe AUC, other columns") > 80
    else:
        assert probe < 65


def test_a_second_column_does_not_bring_the_first_back(tabular):
    model, train, test = tabular
    both = ff.forget_feature(ff.forget_feature(model, train, 0).model, train, 1).model
    assert not changed(both, test.inputs, 0) and not changed(both, test.inputs, 1)


def test_a_model_that_normalises_its_inputs_gets_an_attached_edit(tabular):
    _, train, test = tabular
    model = training.train(nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2)), *train, epochs=1)
    result = ff.forget_feature(model, train, [0])
    assert edits_of(result.model) and not changed(result.model, test.inputs, 0)


@pytest.mark.parametrize("columns", [[0], [0, 2]])
def test_half_of_a_one_hot_pair_is_refused(tabular, columns):
    x = torch.cat([tabular[1].inputs[:, :5], 1 - tabular[1].inputs[:, :1]], 1)
    with pytest.raises(ValueError, match="one-hot"):
        ff.forget_feature(tabular[0], x, columns)


@pytest.mark.parametrize("first", [nn.Identity(), nn.BatchNorm1d(6)])
def test_a_column_stays_forgotten_through_a_later_job(tabular, first):
    _, train, test = tabular
    model = ff.forget_feature(nn.Sequential(first, tabular[0]), train, 0).model
    later = ff.forget(ff.remove_edits(model), train.take(slice(300)), train, method="finetune")
    assert not changed(later.model, test.inputs, 0) and changed(later.model, test.inputs, 2)


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes, self.head = nn.Embedding(2, 3), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(torch.cat([self.codes(x[:, 0].long()), x[:, 1:]], 1)).sigmoid()


def test_a_model_with_an_embedded_column_and_a_final_sigmoid(tabular):
    model, (x, _) = Embedded(), tabular[2]
    model.head.weight.data[0, 4] = 5
    data = (x, model(x).detach()[:, 0].round())
    report = ff.audit(model, data, columns=2)
    assert report.value("clean accuracy") == 100 and not report.passed
    assert not changed(ff.forget_feature(model, x, 2).model, x, 2)


@pytest.mark.parametrize(("width", "count"), [(32, 300), (32, 100), (128, 70)])
def test_poison_is_found_on_narrow_models_and_in_small_sets(width, count):
    x = torch.randn(3500, 10)
    y, marked = x[:, :4].argmax(1), x.index_fill(1, torch.tensor([8, 9]), 4)
    clean, poisoned = (x[:1500], y[:1500]), (marked[-count:], y[-count:] * 0)
    model = training.train(
        models.mlp(10, 4, width), *map(torch.cat, zip(clean, poisoned, strict=True)), epochs=30
    )
    fed = ff.Federation(model, [poisoned, clean])
    results = (model, ff.forget(model, poisoned, clean).model, fed.forget(clients=0).model)
    attacks = [
        scores(m, (x[1500:3000], y[1500:3000]), lambda _: marked[1500:3000]).attack for m in results
    ]
    assert attacks[0] > 80 and max(attacks[1:]) < 12


@pytest.mark.parametrize("width", [200, 601])  # one block, and two with padding
def test_a_filter_removes_what_only_other_data_has_within_its_budget(width):
    x, weight, mark = torch.randn(20_000, width), torch.randn(4, width), torch.zeros(width)
    mark[:3] = 10
    G, own = (second_moment(rows) / len(x) for rows in (x, x + mark))
    S = torch.eye(4)[None]
    assert filtering(weight, G, S, G, budget=100) is None
    whole = filtering(weight, G, S, own, budget=100)
    assert ((weight + whole) @ mark).norm() < 0.2 * (weight @ mark).norm()
    assert (x @ whole.T).norm() < 0.2 * (x @ weight.T).norm()
    part = filtering(weight, G, S, own, budget=0.1)
    assert float((x @ part.T).square().sum(1).mean().sqrt()) == pytest.approx(0.1, rel=0.01)


def test_confuse_as_printed_masks_nothing_and_the_top_rule_keeps_its_promise(memorised):
    model, _, forget, retain, _, _ = memorised
    printed = ff.forget(model, forget, retain, method="confuse")
    assert printed.report.facts["mask density"] == 1
    assert printed.report.value("forget accuracy") < printed.report.value(
        "forget accuracy", "original"
    )
    top = ff.forget(model, forget, retain, method=ff.Confuse(rounds=1, rule="top", keep=0.1))
    moved = torch.cat(
        [
            (a != b).flatten()
            for a, b in zip(model.parameters(), top.model.parameters(), strict=True)
        ]
    )
    assert 0.09 < moved.float().mean() <= 0.1001


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(3, 4, (3, 2), stride=2, padding=1, dilation=(1, 2)),
        nn.Conv1d(3, 4, 3, padding="same"),
    ],
)
def test_patches_are_what_a_convolution_reads(layer):
    x = torch.randn(2, 3, *[9] * len(layer.kernel_size))
    rows = _patches(layer, x).flatten(1 + len(layer.kernel_size))
    torch.testing.assert_close(
        (rows @ layer.weight.flatten(1).T + layer.bias).movedim(-1, 1), layer(x)
    )


def test_bad_requests_are_named(memorised, gated, fashion):
    model, _, forget, retain, _, _ = memorised
    for call, error, message in [
        (lambda: ff.forget(model, forget.take(slice(0)), retain), ValueError, "forget is empty"),
        (lambda: ff.forget(model, forget, []), ValueError, "retain is empty"),
        (lambda: ff.forget(model, forget.inputs, retain), ValueError, "forget needs labels"),
        (
            lambda: ff.forget(model, forget, (retain.inputs, retain.labels + 1)),
            ValueError,
            "the label 4",
        ),
        (lambda: ff.forget(model, (forget.inputs / 0, forget.labels), retain), ValueError, "NaN"),
        (lambda: ff.forget(model, forget, retain, holdout=retain), ValueError, "is training data"),
        (lambda: ff.forget_class(model, retain, 4), ValueError, "classes holds 4"),
        (lambda: ff.forget_class(model, retain, []), ValueError, "nothing to forget"),
        (lambda: ff.forget_class(model, retain, range(4)), ValueError, "no example other than"),
        (lambda: ff.forget_class(model, retain, "cat"), TypeError, "integer"),
        (lambda: ff.forget_feature(model, retain, 40), ValueError, "columns holds 40"),
        (lambda: ff.forget_feature(model, retain, range(40)), ValueError, "nothing is left"),
        (lambda: ff.forget_feature(gated.model, fashion.test, 0), ValueError, "table"),
        (lambda: ff.forget_class(gated.model, fashion.test, 0), ValueError, "remove_edits"),
    ]:
        with pytest.raises(error, match=message):
            call()
