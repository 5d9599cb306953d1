"The examples of docs/extending.md, and what a researcher's own networks, variants and rows can count on."

import os
import re
import shlex
import subprocess
import sys
from functools import partial

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT, TINY, assert_identical, losses, noise, signal_at
from torch import nn

from attn_translate import UserError, attend, attention_loss, evaluate, load, train
from attn_translate.data.datasets import shapes
from attn_translate.data.images import to_bytes
from attn_translate.inference.conversion import export
from attn_translate.inference.inspection import trace_cycle
from attn_translate.inference.tiling import translate_tiled
from attn_translate.method.networks import PatchDiscriminator, ResnetGenerator
from attn_translate.recipes.catalogue import GENERATORS, TERMS, build_networks
from attn_translate.resolving import resolve
from attn_translate.scoring.measures import MEASURES
from attn_translate.speed.compiling import record
from attn_translate.speed.tuned_step import generator_gradients
from attn_translate.storage.runs import Run
from attn_translate.study.planning import plan, split_options
from attn_translate.study.plots import loss_curves
from attn_translate.study.report import report
from attn_translate.training.checkpoints import Stopped


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs/extending.md").read_bytes().decode())


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    "What the page's Python leaves defined. Its rows stay in the tables until this file's tests are over."
    tables, namespace = [(table, dict(table)) for table in (GENERATORS, TERMS, MEASURES)], {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("examples"))
        torch.manual_seed(0)
        for block in blocks("python"):
            exec(block, namespace)
    yield namespace
    for table, before in tables:
        table.clear()
        table.update(before)


@pytest.mark.long
def test_the_pages_commands_sweep_a_variant(tmp_path):
    (tmp_path / "mine.toml").write_text("image_size = 16\nwidth = 4\ndisc_width = 4\n" + blocks("toml")[0])
    environment = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    for line in blocks("sh")[0].splitlines():
        command = [str(ROOT / word) if word.startswith("nbs/") else word for word in shlex.split(line)]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    swept = Run(tmp_path / "outputs/mine/runs/shapes/demo/strong/seed0")
    assert swept.settings.recipe == Run(tmp_path / "runs/strong").settings.recipe
    assert (swept.settings.attention_weight, swept.settings.cycle_weight, swept.step) == (3, 5, 2)
    tables = tmp_path / "outputs/mine/tables/demo"
    row = pd.read_csv(tables / "table-3.csv").query("method == 'strong'").iloc[0]
    assert (row["pairs"], row["mean"]) == (1, pytest.approx(swept.scores[0]["coat_left"], rel=1e-5))
    assert r"strong is attention with cycle\_weight=5, attention\_weight=3" in (tables / "table-3.md").read_text()


def test_a_new_generator_trains_on_both_paths_and_resumes(examples, dataset, tmp_path, monkeypatch):
    values = TINY | {"generator": "unet", "dataset": dataset, "steps": 4, "log_every": 1, "batch_size": 2, "lr": 1e-4}
    values |= {"extra_terms": "colour=2", "augment": True}
    tuned, plain = (
        train(**values, precision="fp32", run_dir=tmp_path / "a"),
        train(**values, tuned=False, run_dir=tmp_path / "b"),
    )
    assert losses(tuned) == [pytest.approx(line, rel=0.01) for line in losses(plain)]
    assert len(loss_curves(tuned.log).axes) == 6
    unbroken = train(**values, precision="bf16", run_dir=tmp_path / "c")
    signal_at(monkeypatch, 1)
    with pytest.raises(Stopped):
        train(**values, precision="bf16", run_dir=tmp_path / "d")
    assert_identical(train(**values, precision="bf16", run_dir=tmp_path / "d"), unbroken)


def test_a_new_generator_is_recorded_for_compiling(examples):
    settings = resolve(**TINY, generator="unet", extra_terms={"colour": 1})
    networks, x, extra = build_networks(settings).initialise(0), noise(1, 3, 16, 16), noise(1, 1, 8, 8)
    function, cycle = partial(generator_gradients, settings=settings), networks.cycle("AtoB")
    graph, shape = record(function, cycle, x, extra)
    with torch.no_grad():
        replayed = shape.unflatten(graph(*nn.ModuleList(cycle).parameters(), -x, -extra))
    torch.testing.assert_close(replayed, function(cycle, -x, -extra))


@given(st.integers(2, 30), st.integers(2, 30), st.sampled_from([7, 16]))
def test_a_new_generator_is_tiled(examples, rows, columns, tile):
    class Guided(examples["UNet"]):
        def extra_inputs(self, x, randoms=None):
            return [x[:, :1, ::2, ::2] - x.mean()]

    torch.manual_seed(0)
    generator, x = Guided(4), noise(1, 3, 2 * rows, 2 * columns)
    torch.testing.assert_close(translate_tiled(generator, x, tile), generator(x))


def test_a_new_generator_and_measure_reach_onnx_and_the_report(examples, tmp_path):
    run = train(**TINY, generator="unet", steps=2, run_dir=tmp_path / "run")
    model, x = load(run, "cpu"), noise(1, 3, 21, 30)
    session = onnxruntime.InferenceSession(export(model, tmp_path / "G.onnx"), providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(
        session.run(None, {"image": x.numpy()})[0], model.translate(x, scale="native"), atol=1e-4
    )
    evaluate(run, results_dir=tmp_path / "results")
    made, scenes = report(preset="demo", outputs=tmp_path), shapes().splits["testA"].squares(range(128), 16)
    rows = made.tables["table-shortcuts"].numbers.query("measure == 'brightening' and method == 'attention'")
    expected = (to_bytes(model.translate(scenes)).float() - to_bytes(scenes)).mean().item()
    assert rows["mean"].iloc[0] == pytest.approx(expected, abs=1e-3) and made.figures["figure-2"].exists()


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2d])
def test_an_image_is_traced_the_same_alone_and_among_others(norm):
    networks, x = build_networks(resolve(**TINY)).initialise(0).double(), noise(3, 3, 16, 16, dtype=torch.float64)
    networks.G.stem.insert(0, norm(3).double())
    together, alone = (trace_cycle(networks.cycle("AtoB"), images) for images in (x, x[:1]))
    torch.testing.assert_close([each[:1] for each in together[:5]], list(alone[:5]))


def resizing(width=8):
    generator = ResnetGenerator(width, 2)
    generator.up1[0] = nn.Sequential(
        nn.Upsample(scale_factor=2), nn.Conv2d(4 * width, 2 * width, 3, 1, 1, padding_mode="reflect")
    )
    return generator


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("side", [16, 64, 192])
def test_weights_that_vanish_are_told_from_real_ones(bf16, side):
    torch.manual_seed(0)
    D, x = PatchDiscriminator(8, 1), noise(1, 3, side, side)
    with torch.autocast("cpu", enabled=bf16):
        assert attend(ResnetGenerator(8, 2), D, x, "block2")[1].shape == (1, side // 4, side // 4)
        with pytest.raises(UserError, match=r"vanish.*instance norm"):
            attend(resizing(), D, x, "block2")


def test_training_refuses_a_generator_whose_weights_vanish(tmp_path, monkeypatch):
    monkeypatch.setitem(GENERATORS, "resizing", lambda settings: resizing())
    with pytest.raises(UserError, match="vanish"):
        train(**TINY, generator="resizing", run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


HEADS = {
    "patches": lambda scores: scores,
    "one number": lambda scores: scores.mean((1, 2, 3)),
    "a column": lambda scores: scores.mean((2, 3)),
    "the batch's mean": lambda scores: scores.mean(),
    "two scales": lambda scores: [scores, scores.mean((2, 3))],
}


@pytest.mark.parametrize(("head", "norm"), [*((head, False) for head in HEADS), ("patches", True)])
@pytest.mark.parametrize("frozen", [False, True])
def test_attend_against_finite_differences(head, norm, frozen):
    torch.manual_seed(0)
    G = (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.LeakyReLU(0.2, inplace=True), nn.Conv2d(4, 3, 3))
        .double()
        .requires_grad_(not frozen)
    )
    D = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4) if norm else nn.Identity(), nn.Tanh(), nn.Conv2d(4, 1, 1)
    ).double()
    x, h = noise(3, 3, 10, 12, dtype=torch.float64), 1e-7
    L, expected = G[0](x).detach(), []
    for i in range(3):
        nudges = h * torch.eye(12, dtype=L.dtype).view(3, 4, 3, 4, 1, 1)[i]
        w = torch.stack([D(G[1:](L + nudge))[i].mean() - D(G[1:](L - nudge))[i].mean() for nudge in nudges]) / (
            2 * h * 80
        )
        expected.append(torch.einsum("k,kij->ij", w, L[i]).relu())
    fake, maps = attend(G, D if norm else lambda images: HEADS[head](D(images)), x, "0")
    torch.testing.assert_close((fake, maps), (G(x), torch.stack(expected)), rtol=1e-4, atol=1e-9)
    assert not G[0]._forward_hooks


def test_the_term_alone_draws_the_maps_together_and_moves_no_discriminator(examples):
    G, F, D_X, D_Y, x = (examples[name] for name in ("G", "F", "D_X", "D_Y", "x"))
    optimiser, history = torch.optim.Adam([*G.parameters(), *F.parameters()], 1e-3), []
    D_Y.zero_grad()
    for _ in range(30):
        fake, there = attend(G, D_Y, x, G[3])
        history.append(attention_loss(there, attend(F, D_X, fake, F[3])[1]))
        optimiser.zero_grad()
        history[-1].backward()
        optimiser.step()
    assert history[-1] < history[0] / 2 and all(p.grad is None for p in (*D_X.parameters(), *D_Y.parameters()))
    with torch.no_grad():
        assert not any(each.requires_grad for each in attend(G, D_Y, x, "3"))


def test_mistakes_with_attend_are_named():
    shared, D, x = nn.ReLU(), nn.Conv2d(3, 1, 1), noise(2, 3, 8, 8)
    G = nn.Sequential(nn.Conv2d(3, 3, 1), shared, nn.Conv2d(3, 3, 1), shared)
    for layer, discriminator, cause in (
        ("nine", D, "no layer 'nine'"),
        (shared, D, "ran 2 times"),
        (D, D, "ran 0 times"),
        ("0", lambda y: D(y.detach()), "detach"),
    ):
        with pytest.raises(UserError, match=cause):
            attend(G, discriminator, x, layer)
    assert attention_loss(torch.eye(2).repeat_interleave(2, 0).repeat_interleave(2, 1)[None], torch.eye(2)[None]) == 0


def test_a_models_raw_map_at_any_layer(tiny_run):
    model, x = load(tiny_run, "cpu"), noise(2, 3, 16, 16)
    for layer in None, "stem", "up1.1":
        expected = attend(model.generators["BtoA"], model.discriminators["BtoA"], x, layer or "block6")[1]
        torch.testing.assert_close(model.attention_map(x, "BtoA", layer), expected, rtol=1e-3, atol=1e-8)
    assert model.attention_map(Image.new("RGB", (80, 40)), layer="up1").shape == (8, 16)
    with pytest.raises(UserError, match="did you mean 'down1'"):
        model.attention_map(x, layer="down_1")


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "mine.toml").write_bytes(text.encode())
        return tmp_path / "mine.toml"

    return write


def test_what_wins_over_what(config):
    path = config(
        "\ufeffepochs = 3\r\ncycle-weight = 8\r\nlr = 1e-4\r\n"
        '[methods."long.run"]\r\nmethod = "cyclegan"\r\ncycle_weight = 2\r\nsteps = 9'
    )
    names = "label", "steps", "cycle_weight", "attention_weight", "lr"
    for given_values, expected in [
        ({}, ("attention", None, 8, 1, 1e-4)),
        ({"steps": 5, "lr": "0.5"}, ("attention", 5, 8, 1, 0.5)),
        ({"method": "long.run"}, ("long.run", 9, 2, 0, 1e-4)),
        ({"method": "long.run", "cycle_weight": 4}, ("long.run+cycle_weight=4", 9, 4, 0, 1e-4)),
    ]:
        settings = resolve(config=path, **given_values)
        assert tuple(getattr(settings, name) for name in names) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sed = 1", "mine.toml: There is no parameter 'sed'"),
        ("preset = demo", "not TOML.*line 1"),
        ("[methods.attention]\nlr = 1", "can't be called 'attention'"),
        ('[methods."../up"]\nlr = 1', "can't be called"),
        ("[methods.weight-0.5]\nlr = 1", "quoted"),
        ("[methods.mine]\natention_weight = 1", "did you mean 'attention_weight'"),
        ("[methods.mine]\nimage_size = 64", "all methods share"),
        ('method = "mien"\n[methods.mine]', "did you mean 'mine'"),
    ],
)
def test_a_mistake_in_the_file(config, text, cause):
    with pytest.raises(UserError, match=cause):
        resolve(config=config(text))


def test_a_variant_keeps_one_meaning_in_a_study(config, tmp_path):
    values = TINY | {"steps": 1, "outputs": tmp_path, "seeds": 0}
    jobs = plan(*split_options(values | {"config": config("[methods.mine]\nlr = 0.01")}))
    assert [(job.settings.label, job.settings.lr) for job in jobs] == [
        ("cyclegan", 1e-3),
        ("attention", 1e-3),
        ("mine", 0.01),
    ]
    train(**jobs[2].train)
    evaluate(**jobs[2].evaluate)
    with pytest.raises(UserError, match="made otherwise than mine"):
        plan(*split_options(values | {"config": config("[methods.mine]\nlr = 0.02")}))
