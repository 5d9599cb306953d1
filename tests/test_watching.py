"Watching a run, choosing among its weights, and setting runs side by side."

import json
import shlex
import shutil
import socket

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import GUIDED, TINY, assert_identical, contents, flags, noise, signal_at, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from attn_translate import UserError, compare, evaluate, load, score, train, translate_files
from attn_translate.cli import main
from attn_translate.inference.conversion import export
from attn_translate.resolving import resolve
from attn_translate.storage.runs import Run
from attn_translate.training import quick_kid
from attn_translate.training.checkpoints import Stopped
from attn_translate.training.loop import worth_keeping

STEADY = TINY | {"decay": 0, "checkpoint_every": 2, "log_every": 2}  # a shorter run is the start of a longer one


@given(st.integers(1, 300), st.integers(1, 40), st.integers(0, 9))
def test_the_kept_weights_are_few_and_spread_out(steps, every, most):
    settings, kept = resolve(steps=steps, keep_weights=most), []
    for step in [*range(every, steps, every), steps]:
        kept += [step] * worth_keeping(step, kept, settings)
    assert len(kept) <= most and steps not in kept
    assert np.diff([0, *kept, steps]).max() <= steps / (most + 1) + every


@given(st.floats(0.1, 100), st.integers(1, 50))
def test_scoring_stays_within_a_twentieth_of_the_time(cost, saves):
    spent = 0
    for save in range(1, saves + 1):
        last = quick_kid.affordable(cost, spent, 1000 * save / saves, save / saves)
        spent += cost * last
    assert spent <= 50 and last == (cost <= 50)


def test_a_step_picks_the_same_weights_in_every_command(dataset, tmp_path, mean_colour):
    long, short = (train(**STEADY, dataset=dataset, steps=n, run_dir=tmp_path / str(n)) for n in (6, 4))
    assert long.earlier_steps == [2, 4]
    for name, arguments in ("picked", [str(long.path), "--step=4"]), ("short", [str(short.path)]):
        assert main(["translate", *arguments, str(dataset / "testA/0.png"), str(tmp_path / f"{name}.png")]) == 0
        assert main(["export", *arguments, str(tmp_path / f"{name}.safetensors")]) == 0
    assert (tmp_path / "picked.png").read_bytes() == (tmp_path / "short.png").read_bytes()
    torch.testing.assert_close(
        *(safetensors.torch.load_file(tmp_path / f"{name}.safetensors") for name in ("picked", "short")), rtol=0, atol=0
    )
    final = evaluate(long)
    assert evaluate(long, step=4) == [each | {"step": 4} for each in evaluate(short)]
    assert long.scores == final == evaluate(long, step=6)
    for wrong, cause in [
        (lambda: load(long, step=3), "choose from 2, 4, 6"),
        (lambda: load(long.weights_file, step=2), "only a run keeps"),
        (lambda: evaluate(long, step=2, results_dir=tmp_path / "results"), "always of the final weights"),
    ]:
        with pytest.raises(UserError, match=cause):
            wrong()


def test_the_quick_kid_is_that_of_score_and_changes_no_weight(random_dinov2, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(quick_kid, "SHARE", 1e9)
    for domain in "AB":
        (dataset / f"val{domain}").mkdir()
        for path in sorted((dataset / f"test{domain}").iterdir())[:4]:
            Image.open(path).rotate(180).resize((16, 16)).save(dataset / f"val{domain}" / path.name)
    values = STEADY | {"dataset": dataset, "steps": 4, "precision": "fp32"}
    run = train(**values, quick_kid=True, run_dir=tmp_path / "watched")
    assert_identical(run, train(**values, run_dir=tmp_path / "unwatched"))
    assert [(each["step"], each["folders"]) for each in run.quick_kids[::2]] == [(n, ["valA", "valB"]) for n in (2, 4)]

    translate_files(load(run, step=2), dataset / "valA", tmp_path / "out", precision="fp32")
    how = {"extractor": "dinov2", "extractor_weights": random_dinov2, "precision": "fp32", "image_size": 16}
    assert run.quick_kids[0]["kid"] == pytest.approx(score(tmp_path / "out", dataset / "valB", **how)["kid"], rel=1e-3)
    assert "Quick KID by step, AtoB (dinov2, protocol quick, 16 px, 4 against 4 images)" in run.summary()

    (dataset / "valA/0.png").write_bytes(b"")
    assert train(**values, quick_kid=True, run_dir=tmp_path / "broken").finished


def test_tensorboard_reads_a_resumed_run(tmp_path, monkeypatch, capsys):
    values = STEADY | {"steps": 6, "run_dir": tmp_path / "run"}
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, 2)
        train(**values)
    first, second, *_, bar = capsys.readouterr().err.splitlines()
    assert "at 16 px, on cpu" in first and "run/samples" in second and "cycle" in bar
    run = train(**values)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    logged = [(line["step"], pytest.approx(line["cycle_AtoB"])) for line in run.log]
    assert [(each.step, each.value) for each in events.Scalars("losses/cycle_AtoB")] == logged
    assert events.Images("samples")[-1].encoded_image_string == run.sample.read_bytes()
    (coat,) = events.Scalars("scores (masks, test, 16 px)/coat_left_AtoB")
    assert coat.value == pytest.approx(run.scores[0]["coat_left"])
    assert not any(socket.gethostname() in path.name.split(".") for path in (run.path / "tensorboard").iterdir())


def test_asking_for_more_steps_names_a_command_that_works(dataset, tmp_path, capsys):
    command = ["train", *flags(**TINY, dataset=dataset, run_dir=tmp_path / "my run")]
    assert main([*command, "--steps=2"]) == 0
    before = contents(tmp_path / "my run")
    assert main([*command, "--steps=5"]) == 1
    assert main(shlex.split(capsys.readouterr().err.rpartition("run: attn-translate")[2])) == 0
    longer = Run(tmp_path / "my run-5")
    assert longer.step == 3 and longer.settings.init.startswith("my run") and contents(tmp_path / "my run") == before


def test_a_run_from_a_guided_model_keeps_its_components(random_dinov2, dataset, tmp_path):
    first = train(**GUIDED, dataset=dataset, steps=1, run_dir=tmp_path / "first")
    (dataset / "trainA/0.png").unlink()
    second = train(**GUIDED, dataset=dataset, steps=1, init=first, run_dir=tmp_path / "second")
    before, after = (weights(run)["G.guide.weight"] for run in (first, second))
    assert torch.equal(before[:, 1:], after[:, 1:]) and not torch.equal(before[:, 0], after[:, 0])


def test_evaluate_gives_a_table_to_a_terminal_and_json_to_a_pipe(dataset, tmp_path, mean_colour, capsys, monkeypatch):
    run = train(**TINY, dataset=dataset, steps=1, run_dir=tmp_path / "run")
    assert main(["evaluate", str(run.path)]) == 0
    scores = json.loads(capsys.readouterr().out)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert main(["evaluate", str(run.path)]) == 0
    head, _, fid, *rest = capsys.readouterr().out.splitlines()
    assert head.startswith("inception-imagenet, protocol test, 16 px; AtoB 4 against 5 images")
    expected = [f"{part['fid']:.1f}" for each in scores for part in (each, each["untranslated"], each["real"])]
    assert fid.split() == ["↓", "FID", *expected] and any("(grey levels)" in line for line in rest)


def test_compare(dataset, tmp_path, mean_colour, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b, c = (train(**TINY, dataset=dataset, steps=1, seed=seed, run_dir=f"runs/{seed}") for seed in range(3))
    fids = [f"{evaluate(run)[0]['fid']:.1f}" for run in (a, b)]
    settings, first, *rest = compare(a, b, c).split("\n\n")
    assert [line.split() for line in settings.splitlines()[1:]] == [["seed", "0", "1", "2"]]
    assert first.splitlines()[2].split()[2:] == fids and "To score runs/2, run evaluate." in rest
    assert Image.open("comparison.jpg").height == 4 * 98
    assert main(["compare", "runs/0", "runs/1"]) == 0 and Image.open("comparison.jpg").height == 3 * 98
    with pytest.raises(UserError, match="in the way"):
        compare(a, b, sheet=dataset / "testA/0.png")


def test_a_shipped_model_is_found_by_name_unless_a_model_lies_there(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr("attn_translate.inference.loading.SHIPPED", tmp_path / "shipped")
    monkeypatch.chdir(tmp_path)
    export(load(tiny_run), "shipped/pets.safetensors")
    (tmp_path / "pets/trainA").mkdir(parents=True)
    x = noise(3, 16, 16)
    shipped, whole = (load(source, "cpu").translate(x, "BtoA") for source in ("pets", tiny_run))
    assert 0 < (shipped - whole).abs().max() < 0.02
    assert train(**TINY | {"blocks": 6}, init="pets", steps=1, run_dir="tuned").finished
    shutil.copytree(tiny_run, "pets", dirs_exist_ok=True)
    assert torch.equal(load("pets", "cpu").translate(x, "BtoA"), whole)
