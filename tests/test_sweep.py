"A tiny sweep, from the notebook to the figures."

import base64
import io
import json
import shutil

import nbformat
import papermill
import pytest
import torch
from PIL import Image
from support import ROOT, TINY, contents

from attn_translate import UserError, evaluate, train
from attn_translate.study import planning
from attn_translate.study.planning import overview, plan, slots, split_options
from attn_translate.study.report import report


def planned(**values):
    return plan(*split_options(TINY | {"steps": 2, "seeds": 3, "methods": "cyclegan,attention"} | values))


def test_a_sweep_end_to_end(tmp_path):
    outputs = tmp_path / "outputs"
    (blocked := outputs / "runs/shapes/demo/cyclegan/seed4").mkdir(parents=True)
    (blocked / "notes.txt").touch()
    parameters = TINY | {"steps": 2, "seeds": "[3,4]", "methods": "cyclegan", "outputs": str(outputs), "workers": 2}
    with pytest.raises(papermill.PapermillExecutionError, match=r"cyclegan seed 4: .*holds other files"):
        papermill.execute_notebook(ROOT / "nbs/reproduce.ipynb", tmp_path / "out.ipynb", parameters)

    shown = [
        each.get("data", {})
        for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells
        for each in cell.get("outputs", [])
    ]
    pictures = {data["text/plain"]: base64.b64decode(data["image/jpeg"]) for data in shown if "image/jpeg" in data}
    assert pictures.keys() == {"figure-1.png", "curves.png", "seeds.png"}
    assert all(Image.open(io.BytesIO(jpeg)).format == "JPEG" for jpeg in pictures.values())
    assert not any("<IPython" in data.get("text/plain", "") for data in shown)
    assert {path.name for path in blocked.with_name("seed3").glob("*.ipynb")} == {"train.ipynb", "evaluate.ipynb"}
    for path, content in contents(blocked.with_name("seed3")).items():
        assert bytes(tmp_path) not in content and bytes(ROOT) not in content, path
    nbformat.read(blocked.with_name("seed3") / "train.ipynb", 4)
    stored = (outputs / "results/shapes/demo/cyclegan/seed3.json").read_text()
    assert json.loads(stored)["settings"]["seed"] == 3 and str(tmp_path) not in stored
    made = contents(outputs / "tables") | contents(outputs / "figures")
    for stem, kinds in ("figure-1", {".png", ".pdf", ".md", ".tex"}), ("table-1", {".md", ".csv", ".tex"}):
        assert {path.suffix for path in made if path.stem == stem} == kinds
    assert {path.stem for path in made if path.suffix == ".png"} == {"figure-1", "curves", "seeds"}  # no attention run

    for name in "runs", "tables", "figures":
        shutil.rmtree(outputs / name)
    report(preset="demo", outputs=outputs)
    assert contents(outputs / "tables") | contents(outputs / "figures") == made
    assert [job.done for job in planned(outputs=outputs)] == [True, False]
    with pytest.raises(UserError, match="steps was 2 and is now 5"):
        planned(outputs=outputs, steps=5)


def test_a_result_from_other_data_is_never_reused(dataset, tmp_path, mean_colour):
    values = {"datasets": str(dataset), "outputs": tmp_path / "outputs"}
    for job in planned(**values):
        train(**job.train)
        evaluate(**job.evaluate)
    assert all(job.done for job in planned(**values))
    assert not any(job.done for job in planned(**values, protocol="all"))
    assert all(path.stat().st_size for path in report(preset="demo", outputs=values["outputs"]).figures.values())
    Image.new("RGB", (20, 20)).save(dataset / "testA" / "0.png")
    with pytest.raises(UserError, match="test was"):
        planned(**values)


def test_two_trainings_never_share_a_result(dataset, tmp_path, mean_colour, monkeypatch):
    first, again = (train(**TINY, dataset=dataset, steps=2, run_dir=tmp_path / name) for name in ("first", "again"))
    evaluate(first, results_dir=(results := tmp_path / "results"))
    evaluate(again, results_dir=results, protocol="all")
    (stored,) = results.rglob("*.json")
    assert [score["protocol"] for score in json.loads(stored.read_text())["scores"]] == ["test", "test", "all", "all"]

    other = torch.float32 if first.config["hardware"]["precision"] == "bfloat16" else torch.bfloat16
    monkeypatch.setattr("attn_translate.speed.tuned_step.choose_dtype", lambda *_: other)  # as on another processor
    elsewhere, before = train(**TINY, dataset=dataset, steps=2, run_dir=tmp_path / "elsewhere"), contents(results)
    with pytest.raises(UserError, match="another training"):
        evaluate(elsewhere, results_dir=results)
    assert contents(results) == before


def test_a_dry_run_writes_and_downloads_nothing(tmp_path):
    jobs = plan(*split_options({"preset": "paper", "dry_run": "true", "outputs": tmp_path, "data_dir": tmp_path}))
    assert len(jobs) == 3 * (10 + 3 * 2) and jobs[0].steps_left == 200 * 1334
    assert not list(tmp_path.iterdir())


def test_each_method_is_estimated_at_its_own_pace(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "stepper", lambda settings, device: 90 if settings.attention_weight else 30)
    monkeypatch.setattr(planning, "median_seconds", lambda seconds, rounds: seconds)
    jobs = planned(outputs=tmp_path, steps=10, seeds="3,4")
    *rows, total = overview(jobs, [{"device": "cpu", "threads": 1}] * 2).splitlines()[1:]
    assert [float(row.split()[-1]) for row in rows] == [5, 15, 5, 15]
    assert total.startswith("About 0.33 hours")


def test_a_login_node_needs_no_gpu(tmp_path):
    study, shared = split_options({"preset": "demo", "device": "cuda:7", "slurm_partition": "gpu", "outputs": tmp_path})
    jobs = plan(study, shared)
    assert overview(jobs, slots(study, jobs)).count("to do") == 30
