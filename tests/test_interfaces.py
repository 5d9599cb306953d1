"The notebooks, the command line, and the package as a whole."

import ast
import json
import re
import shutil
import subprocess
import sys

import nbformat
import papermill
import pytest
from PIL import Image
from support import ROOT, TINY, assert_identical, contents, flags

from attn_translate import train
from attn_translate.cli import main
from attn_translate.config import Settings
from attn_translate.speed.layers import PerImageNorm
from attn_translate.storage.runs import Run


def test_the_notebook_the_command_and_python_train_the_same_seed(dataset, tmp_path):
    values = TINY | {"dataset": str(dataset), "steps": 4, "seed": 43, "flip": "false", "lr": "1e-4", "threads": 1}
    papermill.execute_notebook(
        ROOT / "nbs/train.ipynb", tmp_path / "out.ipynb", values | {"run_dir": str(tmp_path / "notebook")}
    )
    assert main(["train", *flags(**values, run_dir=tmp_path / "command")]) == 0
    python = train(**values | {"flip": False, "lr": 1e-4}, run_dir=tmp_path / "python")
    for name in "notebook", "command":
        assert Run(tmp_path / name).config["seed"] == 43
        assert_identical(Run(tmp_path / name), python)
    outputs = [output for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells for output in cell.get("outputs", [])]
    assert sum(any(kind.startswith("image/") for kind in output.get("data", {})) for output in outputs) == 2


def test_a_mistyped_parameter_stops_the_notebook(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="did you mean 'seed'"):
        papermill.execute_notebook(
            ROOT / "nbs/train.ipynb", tmp_path / "out.ipynb", {"sed": 43, "run_dir": str(tmp_path / "run")}
        )
    assert not (tmp_path / "run").exists()


def test_the_translate_notebook_saves_what_the_command_does(tiny_run, dataset, tmp_path):
    model, source = str(tiny_run.path), str(dataset / "testB/0.png")
    values = {"direction": "BtoA", "strength": 0.5}
    given = values | {"model": model, "source": source, "target": str(tmp_path / "notebook.png"), "layer": "down1"}
    executed = papermill.execute_notebook(ROOT / "nbs/translate.ipynb", tmp_path / "out.ipynb", given)
    assert main(["translate", model, source, str(tmp_path / "command.png"), *flags(**values)]) == 0
    assert (tmp_path / "notebook.png").read_bytes() == (tmp_path / "command.png").read_bytes()
    kinds = {kind for cell in executed.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
    assert kinds >= {"image/jpeg", "application/vnd.jupyter.widget-view+json"}


def test_the_benchmark_notebook_runs(tmp_path):
    executed = papermill.execute_notebook(
        ROOT / "nbs/benchmark.ipynb", tmp_path / "out.ipynb", TINY | {"rounds": 1, "files": 0}
    )
    text = "".join(output.get("text", "") for cell in executed.cells for output in cell.get("outputs", []))
    assert re.search(r"plain cyclegan +[\d.]+ +1\.0", text) and "tuned attention" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train --sed 1", "did you mean '--seed'"),
        ("train --steps 0", "steps can't be '0'"),
        ("train --lr nan", "lr can't be 'nan'"),
        ("train --method atention", "did you mean 'attention'"),
        ("train --dataset nowhere", "no dataset or folder"),
        ("train --image-size 8", "needs image_size"),
        ("train --steps 1 --epochs 1", "only one"),
        ("train --image-size 4096 --pool-size 10000", "GB of memory"),
        ("train --image-size 4096 --zoom 16", "lower zoom"),
        ("translate nowhere a b --window 9,1", "two rising values"),
        ("evaluate nowhere", "not a run"),
        ("score nowhere nowhere", "at least 2 images"),
        ("translate nowhere a b", "no model"),
        ("translate nowhere a b --direction up", "direction can't be 'up'"),
        ("translate", "required"),
    ],
)
def test_a_mistake_is_one_line(arguments, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_the_other_commands(tiny_run, dataset, tmp_path, capsys, mean_colour):
    (dataset / "testA" / "broken.jpg").touch()
    assert (
        main(["translate", str(tiny_run.path), str(dataset / "testA"), str(out := tmp_path / "out"), "--attention"])
        == 1
    )
    assert "broken.jpg" in capsys.readouterr().err
    assert [Image.open(path).size for path in out.iterdir()] == [(30, 24)] * 8
    assert main(["score", str(out), str(dataset / "testB"), "--extractor", "inception-imagenet"]) == 0
    assert json.loads(capsys.readouterr().out).keys() >= {"fid", "kid", "extractor", "protocol", "image_size", "images"}
    assert main(["export", str(tiny_run.path), str(tmp_path / "G.pth")]) == 0


def test_the_benchmark_command_notices_a_wrong_step(capsys, monkeypatch):
    command = ["benchmark", *flags(**TINY, rounds=1)]
    assert main(command) == 0
    assert re.search(r"(?s)\(fp32\) agrees.*plain cyclegan +[\d.]+ +1\.0.*tuned attention", capsys.readouterr().out)
    monkeypatch.setattr(PerImageNorm, "forward", lambda self, x: x)
    assert main(command) == 1 and "DISAGREES" in capsys.readouterr().out


def imported(code):
    return set(
        subprocess.check_output([sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"], text=True).split()
    )


def test_help_imports_no_torch():
    assert "torch" not in imported("from attn_translate.cli import parser; parser().format_help()")


def test_training_and_translating_import_no_notebook_or_scoring_tools():
    assert not {
        "nbdev",
        "fastcore",
        "papermill",
        "IPython",
        "pandas",
        "torchmetrics",
        "timm",
        "transformers",
    } & imported("import attn_translate.training.train, attn_translate.inference.translation")


def test_torchmetrics_is_not_imported_before_a_distance_is_needed():
    assert "torchmetrics" not in imported("from attn_translate import evaluate; import attn_translate.study.report")


def test_the_package_is_what_the_notebooks_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns(".*"))
    shutil.copy(ROOT / "settings.ini", tmp_path)
    (tmp_path / "attn_translate").mkdir()
    subprocess.run(
        [sys.executable, "-c", "from nbdev.doclinks import nbdev_export; nbdev_export.__wrapped__()"],
        cwd=tmp_path,
        check=True,
    )
    exported, committed = (
        {
            path.relative_to(root): text
            for path, text in contents(root / "attn_translate").items()
            if path.suffix == ".py"
        }
        for root in (tmp_path, ROOT)
    )
    assert exported == committed


FOLDERS = ["", "method", "recipes", "data", "speed", "storage", "inference", "scoring", "training", "study"]


def test_imports_run_one_way():
    "A chapter imports only from earlier folders and from earlier chapters of its own. The top three may use any."
    library = ROOT / "nbs/lib"
    notebooks = [path for folder in FOLDERS for path in sorted((library / folder).glob("[0-8]*.ipynb"))]
    assert len(notebooks) + 3 == len([*library.glob("*.ipynb"), *library.glob("[a-z]*/*.ipynb")])
    modules = [".".join([*path.relative_to(library).parent.parts, path.stem[3:]]) for path in notebooks]
    for i, path in enumerate(notebooks):
        cells = [cell.source for cell in nbformat.read(path, 4).cells if cell.source.startswith("#| export")]
        nodes = [node for node in ast.walk(ast.parse("\n".join(cells))) if isinstance(node, ast.ImportFrom)]
        for node in (node for node in nodes if node.module.startswith("attn_translate")):
            used = node.module.removeprefix("attn_translate.")
            assert {used, f"{used}.{node.names[0].name}"} & set(modules[:i]), (path.name, used)


def test_every_link_leads_somewhere():
    pages = {
        path: path.read_bytes().decode()
        for pattern in ("*.md", "docs/*.md", "nbs/**/*.md")
        for path in ROOT.glob(pattern)
    }
    for path in (path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts):
        pages[path] = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    links = [(path, link) for path, text in pages.items() for link in re.findall(r"\]\((?!http)([^)#\s]+)", text)]
    assert len(links) > 100 and [(path.name, link) for path, link in links if not (path.parent / link).exists()] == []


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_bytes().decode()
    assert [name for name in Settings.model_fields if f"`{name}`" not in page] == []
