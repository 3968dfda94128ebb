import copy
import json
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import fastforget as ff
from fastforget.evidence.histogram import Roc, histogram
from fastforget.evidence.tally import Figure
from tests.conftest import noisy_blobs, overfit
from tests.measures import scores


def with_bias(model, bias):
    model = copy.deepcopy(model)
    model.head.bias.data += bias
    return model


def test_figures_match_an_independent_measurement(backdoor, clean_model, fashion, gated):
    report = ff.audit(
        gated,
        iter([fashion.test]),
        trigger=backdoor.trigger,
        original=backdoor.model,
        retrained=clean_model,
    )
    for column, model in [
        ("original", backdoor.model),
        ("unlearned", gated.model),
        ("retrained", clean_model),
    ]:
        found = [
            report.value(m, column)
            for m in ("clean accuracy", "attack success", "recovered accuracy")
        ]
        own = scores(model, fashion.test, backdoor.trigger)
        assert found == pytest.approx([own.clean, own.attack, own.recovered], abs=0.1)
    assert report.verdict == "passed" and report.facts["kind"] == "hides the behaviour at inference"
    assert report.value("gate false alarms") < 3 and report.value("gate misses") < 3
    assert report.value("attack success, shifted", "original") != report.value(
        "attack success, fainter", "original"
    )


@pytest.mark.parametrize(
    ("bias", "verdict"),
    [
        (torch.zeros(10), "attack success is still"),
        (-1000 * torch.eye(10)[0], "class 0 fell"),
        (1000 * torch.eye(10)[4], "clean accuracy fell"),
    ],
    ids=["does nothing", "erases the target class", "constant"],
)
def test_bad_backdoor_removal_is_caught(backdoor, fashion, bias, verdict):
    bad = with_bias(backdoor.model, bias)
    report = ff.audit(
        bad, fashion.test, trigger=backdoor.trigger, original=backdoor.model, variants=False
    )
    assert verdict in report.verdict and not report.passed


def test_a_constant_predictor_fails_even_without_the_original(backdoor, fashion):
    assert not ff.audit(with_bias(backdoor.model, 1000 * torch.eye(10)[4]), fashion.test).passed


def test_membership_catches_doing_nothing_and_overshooting(memorised):
    model, retrained, forget, retain, _, test = memorised
    shadows = ff.train_shadows(
        lambda data: overfit(*torch.utils.data.default_collate(list(data))), noisy_blobs(3000), 3
    )

    def audit(candidate):
        return ff.audit(
            candidate, test, forget=forget, retain=retain, original=model, shadows=shadows
        )

    nothing = audit(model)
    for attack in ("loss attack", "shadow attack", "RMIA"):
        assert f"the {attack} still finds" in nothing.verdict
    assert nothing.value("RMIA TPR at 1% FPR") > nothing.value("loss attack TPR at 1% FPR")
    assert nothing.value("loss attack accuracy") > 55
    overshot = overfit(
        *map(torch.cat, zip(retain, (forget.inputs, (forget.labels + 1) % 4), strict=True))
    )
    assert "overshot" in audit(overshot).verdict
    assert audit(retrained).verdict == "passed"


def test_a_forget_set_of_whole_classes_is_judged_as_such(clean_model, fashion):
    gone = fashion.train.labels == 7
    data = {
        "forget": fashion.train.take(gone),
        "retain": fashion.train.take(~gone),
        "original": clean_model,
    }
    assert "class 7 keeps" in ff.audit(clean_model, fashion.test, **data).verdict
    assert ff.audit(with_bias(clean_model, -1000 * torch.eye(10)[7]), fashion.test, **data).passed


def test_feature_figures(tabular):
    model, _, (x, y) = tabular
    report = ff.audit(model, (x, y), columns=0)
    predicted, group = model(x).argmax(1), x[:, 0] == 1
    assert report.value("TPR, feature = 1") == pytest.approx(
        100 * predicted[group & (y == 1)].float().mean()
    )
    assert report.value("FPR, feature = 0") == pytest.approx(
        100 * predicted[~group & (y == 0)].float().mean()
    )
    assert (
        report.value("predictions that flip with the feature") > 3
        and "still depend" in report.verdict
    )


def test_durability_adds_a_column(backdoor, fashion, gated):
    report = ff.audit(
        gated,
        fashion.test,
        trigger=backdoor.trigger,
        retain=fashion.calibration,
        durability=True,
        variants=False,
    )
    assert report.columns == ["unlearned", "after fine-tuning"]
    assert report.value("clean accuracy", "after fine-tuning") != report.value("clean accuracy")


def test_auc_and_intervals():
    positives, negatives, zero = torch.randn(900) + 1, torch.randn(700), torch.zeros(1).long()
    roc = Roc(histogram(positives, zero, 1), histogram(negatives, zero, 1))
    assert roc.auc().value == pytest.approx(
        100 * (positives[:, None] > negatives).float().mean().item(), abs=0.05
    )
    assert 2 < roc.auc().high - roc.auc().value < 2.6
    rate = Figure.rate(81, 263)  # Newcombe (1998), Table I
    assert (rate.low, rate.high) == pytest.approx((25.53, 36.62), abs=0.01)


def test_class_names_stay_text_everywhere(tmp_path):
    name = '<script>alert("x")</script>[bold]\x1b[2J'
    report = ff.audit(
        nn.Linear(40, 4), noisy_blobs(200), forget=noisy_blobs(50), class_names=[name] * 4
    )
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append(tag),
        texts.append,
    )
    report.to_html(tmp_path / "report.html")
    parser.feed((tmp_path / "report.html").read_text() + report._repr_html_())
    assert "polyline" in tags and not {"script", "link", "img"} & set(tags) and name in texts
    assert "[bold]\\x1b[2J" in str(report)
    assert ff.Report.from_dict(json.loads(report.to_json())) == report
