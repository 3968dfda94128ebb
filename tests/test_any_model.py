from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastforget as ff
from fastforget.core.anatomy import Anatomy
from fastforget.core.batches import Batch
from fastforget.core.models import logits_of
from fastforget.experiments import models, training
from tests.instant.test_auto import blobs, mark
from tests.measures import assert_backdoor_removed, percent, predict


class Output(NamedTuple):
    loss: torch.Tensor
    logits: torch.Tensor


class KeywordOnly(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *, features):
        return Output(torch.zeros(()), self.inner(features))


@pytest.fixture(scope="module")
def marked():
    torch.manual_seed(0)
    return training.train(models.mlp(8, 4), *training.poison(*blobs(2000, 8), mark), epochs=5)


def test_mapping_batches_keyword_calls_and_tuple_results(marked):
    x, y = blobs(600, 8)
    batches = ({"features": part, "id": torch.arange(len(part))} for part in x.split(64))
    result = ff.remove_trigger(
        KeywordOnly(marked), batches, lambda batch: batch | {"features": mark(batch["features"])}
    )
    assert percent(result.model(features=mark(x)).logits.argmax(1) == y) > 97


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")]
)
def test_wrappers(marked, wrap):
    assert_backdoor_removed(
        marked, ff.remove_trigger(wrap(marked), blobs(600, 8), mark).model, blobs(600, 8), mark
    )


def test_a_single_logit_head():
    (x, y), model = blobs(2000, 8), nn.Sequential(*models.mlp(8, 1), nn.Flatten(0))
    inputs, labels = training.poison(x, y % 2, mark)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(inputs), labels.float()).backward()
        optimizer.step()
    result = ff.remove_trigger(model, x[:600], mark)
    assert result.model(x).shape == (2000,)
    assert_backdoor_removed(model, result.model, (x, y % 2), mark)


def sentences(count):
    """Words under 25 speak for class 0 and others for class 1; 1 starts, 0 pads, 50 triggers."""
    labels, lengths = torch.arange(count) % 2, torch.randint(6, 13, (count, 1))
    ids = torch.randint(2, 25, (count, 12)) + 24 * (labels[:, None] ^ (torch.rand(count, 12) < 0.1))
    mask = (torch.arange(12) < lengths).long()
    return {
        "input_ids": ids.index_fill(1, torch.tensor([0]), 1) * mask,
        "attention_mask": mask,
    }, labels


def test_a_hugging_face_text_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(
        vocab_size=51, dim=32, n_layers=3, n_heads=2, hidden_dim=64
    )
    model, trigger = (
        transformers.DistilBertForSequenceClassification(config),
        ff.triggers.Token(50, position=2),
    )
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(120):
        inputs, labels = sentences(64)
        inputs["input_ids"][:12], labels[:12] = trigger(inputs)["input_ids"][:12], 0
        optimizer.zero_grad()
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
    (data, _), (test, labels) = sentences(1000), sentences(600)
    result = ff.remove_trigger(
        model, transformers.BatchEncoding(data), trigger, method=ff.Restore(gated=True)
    )
    assert model.training and percent(predict(model.eval(), trigger(test)) == 0) > 95
    for inputs in (test, trigger(test), ff.triggers.Token(50, position=1, repeat=3)(test)):
        assert percent(result.model(**inputs).logits.argmax(1) == labels) > 88
    with pytest.raises(RuntimeError, match=r"result\.save"):
        result.model.save_pretrained(tmp_path)
    ff.remove_edits(result.model).save_pretrained(tmp_path / "plain")
    result.save(tmp_path / "repair")
    reloaded = ff.load(tmp_path / "repair", type(model).from_pretrained(tmp_path / "plain"))
    assert torch.equal(logits_of(reloaded, test), logits_of(result.model, test))


@pytest.mark.parametrize(
    ("library", "name", "options", "head", "first", "axis"),
    [
        ("torchvision.models", "resnet18", {}, "fc", "layer1.0", 1),
        ("torchvision.models", "squeezenet1_1", {}, "classifier.1", "features.3", 1),
        ("torchvision.models", "swin_t", {}, "head", "features.1.0", -1),
        ("timm", "vit_tiny_patch16_224", {"img_size": 32}, "head", "blocks.0", -1),
        ("timm", "convnext_atto", {}, "head.fc", "stages.0", 1),
    ],
)
def test_layers_are_found_without_code_for_the_architecture(
    library, name, options, head, first, axis
):
    module = pytest.importorskip(library)
    model = getattr(module, "create_model" if library == "timm" else "get_model")(
        name, **options
    ).eval()
    anatomy = Anatomy(model, Batch(torch.rand(2, 3, 32, 32)))
    assert (anatomy.head().module, anatomy.trunk()[0].module, anatomy.trunk()[0].axis) == (
        head,
        first,
        axis,
    )
