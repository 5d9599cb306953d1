"Whole runs, translations and scores on a GPU, against those of a CPU."

import pytest
import torch
from support import GUIDED, SMALL, TINY, losses, noise, signal_at, torchrun

from attn_translate import UserError, evaluate, load, train
from attn_translate.config import Machine
from attn_translate.recipes.catalogue import TERMS
from attn_translate.speed.hardware import running_on
from attn_translate.storage.runs import Run
from attn_translate.training.checkpoints import Stopped

pytestmark = pytest.mark.gpu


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


@pytest.mark.parametrize("graphs", [False, True])
def test_a_guided_run_follows_the_plain_one(dataset, graphs, tmp_path, random_dinov2):
    values = GUIDED | {"dataset": dataset, "steps": 3, "log_every": 1}
    on_gpu = train(**values | {"device": "cuda"}, precision="fp32", cuda_graphs=graphs, run_dir=tmp_path / "gpu")
    assert_follows(on_gpu, train(**values, tuned=False, run_dir=tmp_path / "plain"))


@pytest.mark.parametrize(("first", "then"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_either_device(recipe, first, then, tmp_path, monkeypatch):
    unbroken = train(**recipe, run_dir=tmp_path / "unbroken")
    signal_at(monkeypatch, 2)
    with pytest.raises(Stopped):
        train(**recipe | {"device": first}, run_dir=tmp_path / "run")
    assert_follows(train(**recipe | {"device": then}, run_dir=tmp_path / "run"), unbroken)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_run_under_torchrun_goes_through_nccl(recipe, tmp_path, processes):
    if torch.cuda.device_count() < processes:
        pytest.skip("needs a card for each process")
    ended = torchrun(processes, {"NCCL_DEBUG": "INFO"}, **recipe | {"device": "cuda"}, run_dir=tmp_path / "run")
    assert ended.returncode == 0 and "NCCL INFO" in ended.stdout + ended.stderr, ended.stderr
    assert_follows(Run(tmp_path / "run"), train(**recipe, batch_size=processes, run_dir=tmp_path / "plain"))


def test_fp32_is_not_tf32():
    x, weight = noise(4, 256, 32, 32), noise(256, 256, 3, 3)
    with running_on(Machine(device="cuda")):
        found = torch.conv2d(x.cuda(), weight.cuda()).cpu()
    exact = torch.conv2d(x.double(), weight.double())
    assert (found - exact).norm() < 2e-5 * exact.norm()


@pytest.mark.parametrize("shape", [(3, 37, 50), (2, 3, 32, 32), (3, 1500, 1700)])
def test_translations(tiny_run, shape):
    x = noise(*shape)
    on_gpu, on_cpu = (load(tiny_run, device).translate(x, scale="native").cpu() for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-3, rtol=0)


def test_scores(recipe, tmp_path, mean_colour):
    run = train(**recipe, run_dir=tmp_path / "run")
    on_gpu, on_cpu = (evaluate(run, device=device, results_dir=tmp_path / device)[0] for device in ("cuda", "cpu"))
    for measure in "fid", "kid", "source_share", "noise_gain":
        assert on_gpu[measure] == pytest.approx(on_cpu[measure], rel=0.02, abs=0.01), measure


def test_a_term_that_cannot_be_recorded_names_the_setting(recipe, tmp_path, monkeypatch):
    monkeypatch.setitem(TERMS, "own", lambda passes, _: passes.there.trace.image.mean() * torch.ones(1).cuda().sum())
    values = recipe | {"device": "cuda", "extra_terms": {"own": 1}, "run_dir": tmp_path / "run"}
    with pytest.raises(UserError, match="cuda_graphs=false"):
        train(**values, cuda_graphs=True)
    assert train(**values, cuda_graphs=False).finished
    assert train(**values | {"run_dir": tmp_path / "default"}).finished
