"Runs that repeat, stop, go on, and are never overwritten."

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import COMMAND, ROOT, TINY, assert_identical, contents, flags, losses, signal_at, torchrun, weights

from attn_translate import UserError, evaluate, load, train
from attn_translate.inference.conversion import export
from attn_translate.speed.tuned_step import TunedTrainer
from attn_translate.storage.runs import Run
from attn_translate.training.checkpoints import Stopped


@pytest.fixture
def recipe(dataset):
    return TINY | {"dataset": dataset, "steps": 12, "log_every": 3, "checkpoint_every": 5, "threads": 2}


def test_a_seed_repeats_and_another_differs(recipe, tmp_path):
    first, again, other = (train(**recipe, seed=seed, run_dir=tmp_path / str(i)) for i, seed in enumerate([1, 1, 2]))
    assert_identical(first, again)
    assert losses(first) != losses(other)


@pytest.mark.parametrize(
    ("number", "how"),
    [
        (signal.SIGINT, {"precision": "bf16"}),
        (signal.SIGTERM, {"precision": "fp32"}),
        (signal.SIGTERM, {"tuned": False}),
    ],
)
def test_a_signal_saves_first(recipe, tmp_path, monkeypatch, number, how):
    unbroken = train(**recipe, **how, run_dir=tmp_path / "unbroken")
    signal_at(monkeypatch, 6, number)
    with pytest.raises(Stopped, match="step 7"):
        train(**recipe, **how, run_dir=tmp_path / "run")
    assert_identical(train(**recipe, **how, run_dir=tmp_path / "run"), unbroken)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("write", range(11))
def test_dying_at_any_write_loses_nothing(recipe, tmp_path, monkeypatch, write):
    unbroken, replace, writes = train(**recipe, run_dir=tmp_path / "unbroken"), Path.replace, iter(range(99))

    def dying(path, target):
        if next(writes) == write:
            raise Killed
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", dying)
    with pytest.raises(Killed):
        train(**recipe, run_dir=tmp_path / "run")
    assert_identical(train(**recipe, run_dir=tmp_path / "run"), unbroken)


def test_a_real_kill_and_a_second_writer(recipe, tmp_path):
    recipe, run = recipe | {"steps": 60}, Run(tmp_path / "run")
    with subprocess.Popen([*COMMAND, "train", *flags(**recipe, run_dir=run.path)]) as process:
        while len(run.log) < 3 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(UserError, match="Another process"):
                train(**recipe, run_dir=run)
        finally:
            process.kill()
    with run.log_file.open("a") as file:
        file.write('{"step": 1')
    assert not run.finished
    assert_identical(train(**recipe, run_dir=run), train(**recipe, run_dir=tmp_path / "unbroken"))


def test_a_full_disk_keeps_the_last_state(recipe, tmp_path, monkeypatch):
    run, write = Run(tmp_path / "run"), Path.write_bytes

    def filling(path, content):
        if run.step == 5:
            write(path, content[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space"):
        patch.setattr(Path, "write_bytes", filling)
        train(**recipe, run_dir=run)
    assert run.step == 5 and not list(run.path.rglob("*.partial"))
    assert_identical(train(**recipe, run_dir=run), train(**recipe, run_dir=tmp_path / "unbroken"))


def test_a_non_finite_loss_keeps_the_last_good_state(recipe, tmp_path, monkeypatch):
    step = TunedTrainer.step
    monkeypatch.setattr(
        TunedTrainer, "step", lambda self, x, y, n, guides: step(self, x * torch.nan if n == 9 else x, y, n, guides)
    )
    with pytest.raises(UserError, match=r"non-finite by step 10.*from step 5"):
        train(**recipe, run_dir=tmp_path / "run")
    assert all(value.isfinite().all() for value in weights(tmp_path / "run").values())


def test_a_finished_run_is_never_changed(recipe, dataset, tmp_path, capsys):
    run = train(**recipe, run_dir=tmp_path / "run")
    before, moved = contents(run), shutil.copytree(dataset, tmp_path / "moved")
    train(**recipe | {"dataset": moved}, run_dir=run)
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"lr was 0\.001 and is now 0\.5"):
        train(**recipe, lr=0.5, run_dir=run)
    Image.new("RGB", (24, 24)).save(dataset / "trainA" / "0.png")
    with pytest.raises(UserError, match="fingerprint was"):
        train(**recipe, run_dir=run)
    assert contents(run) == before


def test_weights_that_are_missing_or_foreign_are_refused(recipe, tmp_path):
    run, other = (train(**recipe, seed=seed, run_dir=tmp_path / str(seed)) for seed in (0, 1))
    for cause in "lost its weights", "from another run":
        run.weights_file.unlink() if run.weights_file.exists() else shutil.copy(other.weights_file, run.weights_file)
        before = contents(run)
        for use in evaluate, load, lambda run: train(**recipe, run_dir=run):
            with pytest.raises(UserError, match=cause):
                use(run)
        assert contents(run) == before


def test_training_and_evaluation_give_each_layer_the_same_attention(tmp_path):
    run = train(**TINY, steps=2, precision="bf16", run_dir=tmp_path)  # which leaves the weights channels last
    written, again = run.scores[0], evaluate(run)[0]
    assert written["attention_by_layer"] == pytest.approx(again["attention_by_layer"], abs=1e-3)


def test_a_log_as_an_editor_saves_it(tiny_run, tmp_path):
    run = Run(shutil.copytree(tiny_run, tmp_path / "run"))
    line = run.log_file.read_bytes().strip()
    run.log_file.write_bytes(b"\xef\xbb\xbf" + line + b"\r\n\r\n \n" + line)
    assert run.log == 2 * tiny_run.log
    run.log_file.write_bytes(b"{oops\n" + line)
    with pytest.raises(UserError, match=r"Line 1 of .*log\.jsonl"):
        run.summary()


def test_a_run_folder_names_no_user_and_still_finds_its_data(
    recipe, dataset, tiny_run, tmp_path, monkeypatch, mean_colour
):
    monkeypatch.setenv("HOME", str(home := tmp_path / "alice"))
    monkeypatch.setenv("ATTN_TRANSLATE_CACHE", str(tmp_path / "cache"))
    recipe |= {"dataset": shutil.copytree(dataset, home / "pets"), "blocks": 6, "steps": 2, "data_dir": home}
    recipe |= {"init": shutil.copytree(tiny_run, home / "start")}
    near, far = (train(**recipe, run_dir=place) for place in (home / "runs/near", tmp_path / "far"))
    for run in near, far:
        assert len(evaluate(run)) == 2 and train(**recipe, run_dir=run).finished
        assert not any(b"alice" in content or bytes(tmp_path) in content for content in contents(run).values())
    with pytest.raises(UserError, match="init was start#"):
        train(**recipe | {"init": tiny_run}, run_dir=near)
    shutil.rmtree(tmp_path / "cache")
    assert len(evaluate(home.rename(tmp_path / "bob") / "runs/near")) == 2


def test_a_config_with_absolute_paths_still_opens(recipe, dataset, tiny_run, tmp_path, mean_colour):
    recipe |= {"init": tiny_run, "blocks": 6, "steps": 2}
    run = train(**recipe, run_dir=tmp_path / "run")
    paths = {"dataset": str(dataset), "init": str(tiny_run.path), "run_dir": str(run.path)}
    run.config_file.write_text(json.dumps(run.config | paths))
    assert len(evaluate(run)) == 2 and train(**recipe, run_dir=run).finished


def test_networks_that_start_at_random_are_named(recipe, tiny_run, tmp_path, capsys):
    path = export(load(tiny_run), tmp_path / "latest_net_G_A.pth")
    train(**recipe | {"blocks": 6, "steps": 1}, init=path, run_dir=tmp_path / "run")
    assert "the discriminator for AtoB, the generator for BtoA, the discriminator for BtoA" in capsys.readouterr().err


def test_a_folder_of_other_files_is_refused(recipe, dataset):
    with pytest.raises(UserError, match="holds other files"):
        train(**recipe, run_dir=dataset)


def test_starting_from_a_model(recipe, tiny_run, tmp_path):
    with pytest.raises(UserError, match="set blocks=6"):
        train(**recipe, init=tiny_run, run_dir=tmp_path / "run")
    run = train(**recipe | {"blocks": 6}, init=tiny_run, seed=9, lr=1e-9, run_dir=tmp_path / "run")
    torch.testing.assert_close(weights(run), weights(tiny_run), rtol=0, atol=1e-6)


def test_tiny_images_and_no_test_folders(recipe, dataset, tmp_path):
    for name in "testA", "testB":
        shutil.rmtree(dataset / name)
    for size in (1, 1), (9, 7), (101, 67), (500, 1):
        Image.new("RGB", size).save(dataset / "trainA" / f"{size}.png")
    assert train(**recipe, run_dir=tmp_path / "run").finished
    with pytest.raises(UserError, match="protocol=all"):
        evaluate(tmp_path / "run")


def test_a_stored_run_of_format_1_opens_and_goes_on(tmp_path):
    run = Run(shutil.copytree(ROOT / "tests" / "stored" / "run-v1", tmp_path / "run"))
    assert (run.config["format_version"], run.step, run.finished, run.log[-1]["step"]) == (1, 3, False, 2)
    assert load(run).translate(Image.new("RGB", (5, 9))).size == (5, 9)
    resumed, unbroken = (
        train(**run.settings.recipe, log_every=2, device="cpu", run_dir=path) for path in (run, tmp_path / "new")
    )
    assert losses(resumed)[-1] == pytest.approx(losses(unbroken)[-1], rel=0.02)
    assert len(evaluate(run)) == 2


def test_a_newer_format_is_refused(tiny_run, tmp_path):
    run = Run(shutil.copytree(tiny_run, tmp_path / "run"))
    run.config_file.write_text(json.dumps(run.config | {"format_version": 99}))
    with pytest.raises(UserError, match="upgrade attn-translate"):
        evaluate(run)


@pytest.mark.parametrize(("tuned", "runs"), [(True, ["fresh", "resumed"]), (False, ["resumed"])])
def test_two_processes_match_one_at_twice_the_batch(recipe, tmp_path, monkeypatch, tuned, runs):
    recipe |= {"tuned": tuned, "precision": "fp32", "lr": 1e-5, "threads": 1, "augment": True}
    alone = train(**recipe, batch_size=2, run_dir=tmp_path / "alone")
    signal_at(monkeypatch, 3)
    with pytest.raises(Stopped):
        train(**recipe, batch_size=2, run_dir=tmp_path / "resumed")
    for name in runs:
        ended = torchrun(2, **recipe, run_dir=tmp_path / name)
        assert ended.returncode == 0, ended.stderr
        assert ended.stdout.count("12 steps") == 1
        assert losses(Run(tmp_path / name)) == [pytest.approx(line, rel=1e-3) for line in losses(alone)]
        found, expected = (
            {k: v for k, v in weights(run).items() if tuned or k.endswith("weight")} for run in (tmp_path / name, alone)
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=5e-6)  # the plain path moves cancelled biases by noise


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_no_thread_of_the_process_group_outlives_training(recipe, tmp_path):
    code = "import glob, sys; from attn_translate.cli import main; assert main(sys.argv[1:]) == 0; "
    code += "print(*(open(name).read() for name in glob.glob('/proc/self/task/*/comm')))"
    alone = {"TORCHELASTIC_RUN_ID": "1", "RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    command = [sys.executable, "-c", code, "train", *flags(**recipe, run_dir=tmp_path / "run")]
    assert "gloo" not in subprocess.check_output(command, env=os.environ | alone, text=True)
