import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastforget as ff
from fastforget.core.cohort import Member, size_of
from fastforget.core.edited import edits_of
from fastforget.experiments import training
from fastforget.instant import pairs
from fastforget.instant.survey import SurveyRequest
from tests.measures import assert_backdoor_removed, percent, scores, snapshot


@pytest.mark.parametrize("attack", ["backdoor", "blended"])
def test_the_backdoor_is_there_before_and_gone_after(request, fashion, attack):
    model, trigger = request.getfixturevalue(attack)
    result = ff.remove_trigger(model, fashion.calibration.inputs, trigger)
    assert_backdoor_removed(model, result.model, fashion.test, trigger)
    assert result.report.verdict == "passed"
    assert result.report.value("attack success", "original") > 90
    assert result.report.facts["target class"] == 0


def test_the_callers_model_and_data_are_untouched(backdoor, fashion):
    model, images = copy.deepcopy(backdoor.model).train(), fashion.calibration.inputs.clone()
    model(images[:4]).sum().backward()
    before, random_state = snapshot(model), torch.get_rng_state()

    def in_place(x):
        x[..., :5, :5] = 1
        return x

    result = ff.remove_trigger(model, images, in_place)
    assert snapshot(model) == before
    assert torch.equal(images, fashion.calibration.inputs)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not {p.data_ptr() for p in model.parameters()} & {
        p.data_ptr() for p in result.model.parameters()
    }


def test_order_and_batching_do_not_matter_and_one_pass_is_enough(backdoor, fashion, gated):
    loader = DataLoader(TensorDataset(*fashion.calibration), batch_size=37, shuffle=True)
    with torch.inference_mode():
        again = ff.remove_trigger(
            backdoor.model, iter(loader), backdoor.trigger, method=ff.Restore(True)
        )
    x = backdoor.trigger(fashion.test.inputs[:200])
    torch.testing.assert_close(again.model(x), gated.model(x), atol=2e-2, rtol=0)


def test_memory_does_not_grow_with_the_data(backdoor, monkeypatch):
    monkeypatch.setattr(pairs, "_MOST_HELD_OUT", 50)
    sizes = []
    for batches in (4, 16):
        member = Member((torch.rand(100, 1, 28, 28) for _ in range(batches)), backdoor.trigger)
        summary = SurveyRequest().answer(backdoor.model, member)
        sizes.append((size_of(summary), sum(len(clean) for clean, _ in pairs.held_out(member))))
    assert sizes[0][0] == sizes[1][0] and sizes[1][1] < 90


@pytest.mark.parametrize("layer", ["top", "pool", "flatten", "head", "block2", "top.0:input"])
def test_a_named_layer_flat_or_convolutional(backdoor, fashion, layer):
    model, trigger = backdoor
    result = ff.remove_trigger(model, fashion.calibration, trigger, layer=layer, method="restore")
    assert result.report.facts["layers"][0].startswith(layer)
    assert scores(result.model, fashion.test, trigger).attack < 10


def test_plain_weights_load_into_the_plain_architecture(backdoor, fashion):
    model, trigger = backdoor
    result = ff.remove_trigger(model, fashion.calibration, trigger, method=ff.Restore(gated=False))
    fresh = copy.deepcopy(model)
    fresh.load_state_dict(result.model.state_dict())
    assert not edits_of(result.model) and result.report.facts["kind"] == "changes the weights"
    assert scores(fresh, fashion.test, trigger).attack < 10


def blobs(count, width):
    labels = torch.arange(count) % 4
    return torch.randn(count, width) * 0.3 + 3 * torch.eye(4, width)[labels], labels


def mark(x):
    return torch.cat([x[:, :-1], x[:, -1:] + 8], 1)


def test_plain_weights_are_preferred_when_they_are_as_good():
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    training.train(model, *training.poison(*blobs(2000, 8), mark), epochs=5)
    result = ff.remove_trigger(model, blobs(1000, 8), mark)
    assert not edits_of(result.model)
    assert_backdoor_removed(model, result.model, blobs(1000, 8), mark)


@pytest.mark.parametrize("hidden", [0, 9000])
def test_a_bare_linear_model_and_a_very_wide_head(hidden):
    model = (
        nn.Sequential(nn.Linear(8, hidden), nn.ReLU(), nn.Linear(hidden, 4))
        if hidden
        else nn.Linear(8, 4)
    )
    training.train(
        model, *training.poison(*blobs(1000, 8), mark), epochs=5, lr=0.003 if hidden else 0.1
    )
    result = ff.remove_trigger(model, blobs(500, 8), mark)
    assert_backdoor_removed(model, result.model, blobs(1000, 8), mark)
    if hidden:
        with pytest.raises(ValueError, match="9000 features; the limit is 8192"):
            ff.remove_trigger(model, blobs(500, 8), mark, method="instantforget")


def test_bfloat16_weights(backdoor, fashion):
    model = copy.deepcopy(backdoor.model).bfloat16()
    result = ff.remove_trigger(model, fashion.calibration.take(slice(400)), backdoor.trigger)
    assert result.model(fashion.test.inputs[:2].bfloat16()).dtype == torch.bfloat16
    assert scores(result.model, fashion.test.take(slice(400)), backdoor.trigger).attack < 8


@pytest.mark.parametrize("attack", ["backdoor", "blended"])
def test_calibration_data_that_is_itself_poisoned(request, fashion, attack):
    model, trigger = request.getfixturevalue(attack)
    result = ff.remove_trigger(model, training.poison(*fashion.calibration, trigger), trigger)
    assert_backdoor_removed(model, result.model, fashion.test, trigger)


def test_the_gate_is_a_detector(backdoor, fashion, gated):
    assert percent(ff.detect(gated.model, fashion.test).flagged) < 3
    assert percent(ff.detect(gated.model, backdoor.trigger(fashion.test.inputs)).flagged) > 97
    with pytest.raises(ValueError, match="no gate"):
        ff.detect(backdoor.model, fashion.test)


def test_a_nan_row_is_refused_by_batch(backdoor, fashion):
    batches = list(fashion.calibration.inputs.clone().split(100))
    batches[3][7, 0, 20, 20] = torch.nan
    with pytest.raises(ValueError, match=r"batch 3 .* row 7"):
        ff.remove_trigger(backdoor.model, batches, backdoor.trigger)


def test_a_clean_model_and_a_wrong_trigger_are_refused(backdoor, clean_model, fashion):
    for model, trigger in [(clean_model, backdoor.trigger), (backdoor.model, ff.triggers.Warp())]:
        with pytest.raises(ValueError, match="no backdoor found with this trigger"):
            ff.remove_trigger(model, fashion.calibration, trigger)


def test_pairs_out_of_step_are_refused(backdoor, fashion):
    with pytest.raises(ValueError, match="same order"):
        ff.remove_trigger(
            backdoor.model, fashion.calibration, lambda x: backdoor.trigger(x.roll(1, 0))
        )


def test_few_distinct_examples_and_one_class_are_refused(backdoor, fashion):
    images, labels = fashion.calibration
    with pytest.raises(ValueError, match="30 distinct examples"):
        ff.remove_trigger(backdoor.model, images[:30].repeat(30, 1, 1, 1), backdoor.trigger)
    with pytest.raises(ValueError, match="is one class"):
        ff.remove_trigger(
            backdoor.model, fashion.train.inputs[fashion.train.labels == 1], backdoor.trigger
        )
    with pytest.raises(ValueError, match="no example of the target class 0"):
        ff.remove_trigger(
            backdoor.model, (images[labels != 0], labels[labels != 0]), backdoor.trigger
        )


def test_auto_raises_with_its_best_attempt_when_it_cannot_forget(backdoor, fashion):
    with pytest.raises(ff.UnlearningFailed, match="attack success is still") as failure:
        ff.remove_trigger(backdoor.model, fashion.calibration, backdoor.trigger, layer="stem:input")
    assert not failure.value.report.passed and isinstance(failure.value.result.model, nn.Module)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": {"weight": 1}}, TypeError, "nn.Module"),
        ({"data": torch.empty(0, 1, 28, 28)}, ValueError, "empty"),
        ({"trigger": ff.triggers.Patch}, TypeError, "trigger must map"),
        ({"trigger": lambda x: x[:1]}, ValueError, "examples into 1"),
        ({"trigger": lambda x: None}, TypeError, "the trigger's result"),
        ({"layer": "blok2"}, ValueError, "near matches: block2"),
        ({"method": "best"}, ValueError, "'instantforget'"),
        ({"suspects": torch.ones(3)}, ValueError, "not both"),
    ],
)
def test_bad_arguments_are_named(backdoor, fashion, change, error, message):
    arguments = {"model": backdoor.model, "data": fashion.calibration, "trigger": backdoor.trigger}
    with pytest.raises(error, match=message):
        ff.remove_trigger(**(arguments | change))
