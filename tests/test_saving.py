import copy
import hashlib
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fastforget as ff
from fastforget import storage
from fastforget.core.edited import edits_of
from fastforget.core.weights import digest
from fastforget.experiments import models, training
from tests.measures import scores, snapshot

FIXTURES = Path(__file__).parent / "fixtures"
METHODS = [
    ff.Restore(gated=False),
    ff.InstantForget(alpha=0.5),
    ff.InstantForget(perturbation="patch_swap", samples=2),
]


@pytest.fixture
def both(backdoor, fashion):
    return torch.cat([fashion.test.inputs[:20], backdoor.trigger(fashion.test.inputs[:20])])


def same_outputs(first, second, x):
    outputs = []
    for model in (first, second):
        torch.manual_seed(0)
        outputs.append(model(x))
    return torch.equal(*outputs)


@pytest.mark.parametrize("method", [*METHODS, None, "gated"])
def test_a_reload_gives_identical_outputs(backdoor, fashion, gated, both, method, tmp_path):
    arguments = {} if method is None else {"trigger": backdoor.trigger, "method": method}
    result = (
        gated
        if method == "gated"
        else ff.remove_trigger(backdoor.model, fashion.calibration.take(slice(300)), **arguments)
    )
    result.save(tmp_path)
    before = snapshot(backdoor.model)
    assert same_outputs(ff.load(tmp_path, backdoor.model), result.model, both)
    assert snapshot(backdoor.model) == before and ff.load_report(tmp_path) == result.report


def test_edits_stack_and_come_off_again(fashion, tmp_path):
    triggers, (inputs, labels) = [ff.triggers.Patch(), ff.triggers.Sinusoid()], fashion.train
    inputs, labels = (x.flip(0) for x in training.poison(inputs, labels, triggers[1], target=5))
    model = training.train(
        models.small_resnet(1, width=8),
        *training.poison(inputs, labels, triggers[0]),
        epochs=4,
        batch_size=64,
    )
    result = ff.remove_trigger(
        model, fashion.calibration, triggers[0], method=ff.Restore(gated=True)
    )
    result = ff.remove_trigger(
        result.model, fashion.calibration, triggers[1], method=ff.Restore(gated=True)
    )
    result.save(tmp_path)
    for trigger, target in zip(triggers, (0, 5), strict=True):
        report = ff.audit(
            ff.load(tmp_path, model),
            fashion.test,
            trigger=trigger,
            target=target,
            original=model,
            variants=False,
        )
        assert (
            report.value("attack success", "original") > 85 and report.value("attack success") < 8
        )
    assert same_outputs(ff.remove_edits(result.model), model, fashion.test.inputs[:9])


def test_damaged_newer_and_foreign_results_are_refused(backdoor, clean_model, gated, tmp_path):
    gated.save(good := tmp_path / "good")
    with pytest.raises(ValueError, match="not the one"):
        ff.load(good, clean_model)
    tensors = next(good.glob("*.safetensors")).name
    for name, change, message in [
        (tensors, lambda x: x[:-10], "truncated"),
        (tensors, lambda x: x[:-1] + bytes([x[-1] ^ 1]), "altered"),
        (storage.MANIFEST, lambda x: x[:-10], "truncated"),
        (storage.MANIFEST, lambda x: x.replace(b'"input"', b'"output"'), "altered"),
        (storage.MANIFEST, lambda x: json.dumps(json.loads(x) | {"format": 2}).encode(), "upgrade"),
    ]:
        bad = shutil.copytree(good, tmp_path / "bad", dirs_exist_ok=True)
        (bad / name).write_bytes(change((bad / name).read_bytes()))
        with pytest.raises(ValueError, match=message):
            ff.load(bad, backdoor.model)


def test_nothing_is_overwritten_unasked_or_by_half(
    backdoor, fashion, gated, both, tmp_path, monkeypatch
):
    gated.save(tmp_path)
    other = ff.remove_trigger(
        backdoor.model, fashion.calibration.take(slice(300)), backdoor.trigger, method=METHODS[0]
    )
    with pytest.raises(FileExistsError):
        other.save(tmp_path)
    write = storage.write_atomically
    monkeypatch.setattr(
        storage,
        "write_atomically",
        lambda path, content: write(path, None if path.suffix == ".json" else content),
    )
    with pytest.raises(TypeError):
        other.save(tmp_path, overwrite=True)
    assert same_outputs(ff.load(tmp_path, backdoor.model), gated.model, both)
    monkeypatch.undo()
    other.save(tmp_path, overwrite=True)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_results_of_every_released_format_open(folder):
    recorded, model = (
        safetensors.torch.load_file(folder / "recorded.safetensors"),
        models.mlp(8, 4, 8),
    )
    inputs, outputs = recorded.pop("inputs"), recorded.pop("outputs")
    model.load_state_dict(recorded)
    torch.testing.assert_close(ff.load(folder, model)(inputs), outputs, atol=1e-4, rtol=1e-4)
    assert ff.load_report(folder).figures


def test_a_state_dict_never_fits_the_plain_architecture(backdoor, gated, both):
    with pytest.raises(RuntimeError, match=r"head\.weight"):
        copy.deepcopy(backdoor.model).load_state_dict(gated.model.state_dict())
    twin = copy.deepcopy(gated.model)
    twin.load_state_dict(gated.model.state_dict())
    assert same_outputs(twin, gated.model, both)


def test_pickling_copying_casting_tracing_and_compiling_keep_the_repair(
    backdoor, fashion, gated, both
):
    torch.save(gated.model, file := io.BytesIO())
    file.seek(0)
    assert same_outputs(torch.load(file, weights_only=False), gated.model, both)
    assert (
        scores(
            copy.deepcopy(gated.model).bfloat16(), fashion.test.take(slice(300)), backdoor.trigger
        ).attack
        < 8
    )
    for other in (
        torch.compile(gated.model, fullgraph=True, backend="aot_eager"),
        torch.jit.trace(gated.model, both[:2]),
    ):
        torch.testing.assert_close(other(both), gated.model(both), atol=1e-3, rtol=1e-3)


def test_an_edit_refuses_weights_that_were_trained_further(gated, fashion):
    model = training.train(copy.deepcopy(gated.model), *fashion.test.take(slice(256)), epochs=1)
    with pytest.raises(RuntimeError, match="weights have changed"):
        model(fashion.test.inputs[:2])
    assert not edits_of(ff.remove_edits(model))


@pytest.fixture(scope="module")
def stacked(blended, fashion):
    model = ff.remove_trigger(blended.model, fashion.calibration, blended.trigger).model
    assert len(edits_of(model)) == 2
    return model, torch.cat([fashion.test.inputs[:5], blended.trigger(fashion.test.inputs[:5])])


def test_an_exported_program_runs_without_fastforget(stacked, tmp_path):
    model, x = stacked
    program = torch.export.export(
        model, (x[:3].clone(),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
    )
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((x, model(x).detach()), tmp_path / "check.pt")
    script = """import sys, torch; sys.modules["fastforget"] = None; x, y = torch.load("check.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(x), y, atol=1e-3, rtol=1e-3)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_onnx_runs_in_onnxruntime(stacked, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, x = stacked
    shapes = [{0: torch.export.Dim.AUTO}]
    torch.onnx.export(
        model,
        (x[:3].clone(),),
        tmp_path / "model.onnx",
        input_names=["x"],
        dynamic_shapes=shapes,
        verbose=False,
    )
    (found,) = runtime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"x": x.contiguous().numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(found), model(x), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 2**18), (67, 256, 3, 3)])
def test_a_digest_is_that_of_the_whole_tensor_in_any_layout(shape):
    tensor = torch.randn(shape)
    whole = hashlib.sha256(f"torch.float32{list(shape)}".encode() + tensor.numpy().tobytes())
    turned = tensor.to(memory_format=torch.channels_last) if len(shape) == 4 else tensor
    assert digest(tensor) == digest(turned) == whole.hexdigest()[:32]
