"Whole runs, translations and scores on a GPU, against those of a CPU."

import subprocess
import sys

import pytest
import torch
from support import SMALL, TINY, flags, losses, noise, signal_at

from attn_translate import evaluate, load, train
from attn_translate.checkpoints import Stopped
from attn_translate.runs import Run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("whole_fp32")]


@pytest.fixture
def recipe(dataset):
    return TINY | {"dataset": dataset, "steps": 6, "log_every": 2, "precision": "fp32", "lr": 1e-4}


def assert_follows(run, other):
    for line, expected in zip(losses(run), losses(other), strict=True):
        assert line == pytest.approx(expected, rel=0.05, abs=0.01)


@pytest.mark.parametrize("values", [{}, SMALL | {"width": 8, "batch_size": 2}], ids=str)
@pytest.mark.parametrize("graphs", [False, True])
def test_a_run_follows_the_plain_one(recipe, values, graphs, tmp_path, random_resnet):
    on_gpu = train(**recipe | values | {"device": "cuda"}, cuda_graphs=graphs, run_dir=tmp_path / "gpu")
    assert_follows(on_gpu, train(**recipe | values, tuned=False, run_dir=tmp_path / "plain"))


@pytest.mark.parametrize(("first", "then"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_either_device(recipe, first, then, tmp_path, monkeypatch):
    unbroken = train(**recipe, run_dir=tmp_path / "unbroken")
    signal_at(monkeypatch, 2)
    with pytest.raises(Stopped):
        train(**recipe | {"device": first}, run_dir=tmp_path / "run")
    assert_follows(train(**recipe | {"device": then}, run_dir=tmp_path / "run"), unbroken)


def test_a_run_under_torchrun(recipe, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1"]
    arguments = flags(**recipe | {"device": "cuda"}, run_dir=tmp_path / "run")
    subprocess.run([*torchrun, "-m", "attn_translate", "train", *arguments], check=True)
    assert_follows(Run(tmp_path / "run"), train(**recipe, run_dir=tmp_path / "plain"))


@pytest.mark.parametrize("shape", [(3, 37, 50), (2, 3, 32, 32), (3, 1500, 1700)])
def test_translations(tiny_run, shape):
    x = noise(*shape)
    on_gpu, on_cpu = (load(tiny_run, device).translate(x, scale="native").cpu() for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-3, rtol=0)


def test_scores(recipe, tmp_path, mean_colour):
    run = train(**recipe, run_dir=tmp_path / "run")
    on_gpu, on_cpu = (evaluate(run, device=device, results_dir=tmp_path / device)[0] for device in ("cuda", "cpu"))
    for measure in "fid", "kid", "source_share", "noise_damage":
        assert on_gpu[measure] == pytest.approx(on_cpu[measure], rel=0.02, abs=0.01), measure
