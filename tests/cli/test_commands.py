import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import fastforget as ff
from fastforget.cli import app
from fastforget.cli.models import Opened, open_model
from fastforget.cli.reader import Reader
from fastforget.core.weights import digests
from fastforget.experiments import datasets, models
from tests.measures import assert_backdoor_removed

CNN, TABLE = (f"{Path(__file__).with_name('factories.py')}:{name}" for name in ("cnn", "table"))


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def as_bytes(images):
    return (images[:, 0] * 255).round().byte().numpy()


@pytest.fixture
def files(tmp_path, backdoor, fashion, tabular, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(
        {
            "epoch": 3,
            "state_dict": {f"module.{k}": x for k, x in backdoor.model.state_dict().items()},
        },
        "cnn.pt",
    )
    np.savez(
        "clean.npz", x=as_bytes(fashion.calibration.inputs), y=fashion.calibration.labels.numpy()
    )
    torch.save(tabular[0].state_dict(), "table.pt")
    np.savetxt(
        "table.csv",
        np.c_[tabular[2].inputs, tabular[2].labels],
        "%.4f",
        ",",
        header="Sex,b,c,d,e,f,Label",
        comments="",
    )


def test_help_does_not_import_torch():
    script = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('fastforget')"
    assert "remove-trigger" in subprocess.check_output(
        [sys.executable, "-c", script, "--help"], text=True
    )


def test_info_names_a_kernel_and_a_reason_for_each_operator():
    routes = json.loads(run("info", "--json").stdout)["routes"]
    assert sum(route["kernel"].startswith("C++") and bool(route["why"]) for route in routes) == 4


def test_the_demo_removes_both_backdoors():
    rows = [line.split() for line in run("demo").stdout.splitlines() if "attack success" in line]
    assert len(rows) == 2 and all(float(row[2]) > 85 and float(row[4]) < 6 for row in rows)


def test_remove_trigger_then_audit(files, backdoor, fashion):
    command = [
        "remove-trigger",
        CNN,
        "clean.npz",
        "--weights",
        "cnn.pt",
        "--trigger",
        "patch(size=5)",
        "--out",
        "out",
    ]
    assert json.loads(run(*command, "--json").stdout)["passed"]
    assert_backdoor_removed(
        backdoor.model, ff.load("out", backdoor.model), fashion.test, backdoor.trigger
    )
    assert "--overwrite" in run(*command, code=2).output
    audit = ["audit", CNN, "clean.npz", "--weights", "cnn.pt", "--trigger", "patch"]
    assert "verdict: passed" in run(*audit, "--result", "out", "--out", "audit").stdout
    assert (
        "attack success is still" in run(*audit, code=1).stdout
        and Path("audit/report.html").exists()
    )
    run(*command[:-1], "failed", "--layer", "stem:input", code=1)
    assert sorted(path.name for path in Path("failed").iterdir()) == ["report.html", "report.json"]


def test_forget_a_column_by_name(files, tabular):
    run("forget", TABLE, "table.csv", "--weights", "table.pt", "--column", "sex", "--out", "out")
    assert ff.load("out", tabular[0])[0].weight[:, 0].eq(0).all()


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([CNN, "missing.npz"], "does not exist"),
        ([CNN, "table.csv"], "cannot take the examples"),
        ([CNN, "clean.npz", "--weights", "table.pt"], "does not fit the model"),
        ([CNN, "clean.npz", "--weights", "code.pt"], "could run code"),
        ([CNN, "clean.npz", "--weights", "table.csv"], "table.csv"),
        ([CNN, "clean.npz", "--trigger", "square"], "--trigger must be"),
        ([CNN, "clean.npz", "--device", "abacus"], "--device abacus"),
        ([CNN + "x", "clean.npz"], "no function or class"),
        (["cnn.pt", "clean.npz"], "--weights"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(files, arguments, message):
    torch.save(RunsCode(), "code.pt")
    assert message in run("audit", *arguments, code=2).output
    assert not Path("ran").exists()


@pytest.mark.parametrize("spec", ["torchvision:resnet18", "resnet18", "timm:resnet18"])
def test_a_named_architecture_takes_its_classes_from_the_checkpoint(spec, tmp_path):
    pytest.importorskip("timm")
    torch.save((model := models.resnet18(7)).state_dict(), tmp_path / "weights.pt")
    assert digests(open_model(spec, tmp_path / "weights.pt", "cpu", None, None).model) == digests(
        model
    )


def read(path, model, class_names=None):
    return next(Reader(Opened(model.eval()), None, class_names).read(path).batches())


CLEAN = "a,b,label\n1.5,-2,yes\n0.25,1000,no\n3,4,yes\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , ").replace("label", "LABEL"),
        "Survey of 2026\n\n" + CLEAN.replace("\n0", "\n\n,,\n0"),
        "Survey,,\n" + CLEAN,
        ',"a","b","label"\n0,1.5,-2,"yes"\n1,0.25,1e3,"no"\n2,3,4,"yes"',
    ],
)
def test_csv_as_people_save_it(text, tmp_path):
    (tmp_path / "data.CSV").write_bytes(text.encode())
    batch = read(tmp_path / "data.CSV", models.mlp(2))
    assert batch.inputs.tolist() == [[1.5, -2], [0.25, 1000], [3, 4]] and batch.labels.tolist() == [
        1,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1000", '"1,000"').encode(), "line 3, holds '1,000'"),
        (CLEAN.replace("-2", "").encode(), "line 2, is empty"),
        (CLEAN.replace(",no", "").encode(), "line 3: 2 values"),
        (CLEAN.replace("no", "yes").encode(), "--class-names"),
        (CLEAN.split("\n", 1)[1].encode(), "expected a header"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (("c," * 9000 + "c\n").encode() * 2, "the limit is"),
    ],
    ids=range(7),
)
def test_unclear_csv_names_the_cause(content, message, tmp_path):
    (tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "data.csv", models.mlp(2))


def test_image_folders_and_parquet_as_people_keep_them(tmp_path):
    Image, parquet = pytest.importorskip("PIL.Image"), pytest.importorskip("pyarrow.parquet")
    images, model = datasets.fashion_sample().inputs[:3], models.small_resnet(1, 2)
    pixels, folder = as_bytes(images), tmp_path / "images"
    turned = Image.Exif()
    turned[0x0112] = 3
    for name, image, options in [
        ("Bag/1.PNG", Image.fromarray(pixels[0]).convert("RGBA"), {}),
        ("Bag/2.png", Image.fromarray(pixels[1].astype(np.uint16) * 257), {}),
        ("coat/3.png", Image.fromarray(pixels[2]).rotate(180), {"exif": turned}),
        (".ipynb_checkpoints/4.png", Image.fromarray(pixels[0]), {}),
    ]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name, **options)
    for junk in ("Bag/._1.PNG", "coat/Thumbs.db", "README.txt"):
        (folder / junk).write_text("junk")
    batch = read(folder, model)
    assert torch.equal(batch.inputs, images) and batch.labels.tolist() == [0, 0, 1]
    assert read(folder, model, "coat, bag").labels.tolist() == [1, 1, 0]

    Image.fromarray(pixels[0]).save(encoded := io.BytesIO(), "png")
    table = pytest.importorskip("pyarrow").table(
        {"img": [{"bytes": encoded.getvalue(), "path": ""}], "label": [1]}
    )
    parquet.write_table(table, tmp_path / "data.parquet")
    assert torch.equal(read(tmp_path / "data.parquet", model).inputs, images[:1])

    Image.fromarray(pixels[0][:20]).save(folder / "coat/5.png")
    with pytest.raises(ValueError, match="give --size"):
        read(folder, model)
    (folder / "coat/5.png").write_text("cut short")
    with pytest.raises(ValueError, match=r"5\.png cannot be read"):
        read(folder, model)


def test_reproduce_runs_resumes_and_says_where_data_goes(tmp_path, monkeypatch):
    for module in ("pandas", "matplotlib"):
        pytest.importorskip(module)
    monkeypatch.setattr(datasets, "CACHE", tmp_path / "cache")
    command = [
        "reproduce",
        "confuse",
        "--dataset",
        "adult",
        "--data",
        tmp_path,
        "--seeds",
        "2",
        "--json",
    ]
    assert "adult/adult.data" in run(*command, code=2).output
    (tmp_path / "adult").mkdir()
    for name, end in (("adult.data", ""), ("adult.test", ".")):
        rows = [
            f"{age}, A, {i}, B, {i % 7}, C, D, E, F, {'Male' if i % 3 else 'Female'}, "
            f"{i % 5}, {i % 2}, {i % 11}, G, "
            f"{'>' if age + 9 * bool(i % 3) > 55 else '<='}50K{end}"
            for i, age in enumerate(torch.randint(18, 80, (2000,)).tolist())
        ]
        (tmp_path / "adult" / name).write_text(
            "|1x3 Cross validator\n" * bool(end) + "\n".join(rows)
        )
    first = json.loads(run(*command).stdout)
    flips = {row["method"]: row["predictions that flip with the feature"] for row in first["rows"]}
    assert flips["original"]["mean"] > 3 and flips["fastforget"] == {"mean": 0, "std": 0}
    assert json.loads(run(*command).stdout) == first and Path(first["plots"][0]).exists()
