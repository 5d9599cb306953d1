"The departures of the small recipe, and the learned mask."

import math

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SMALL, TINY, assert_identical, noise, weights
from torch import nn
from torch.nn.functional import affine_grid, grid_sample

from attn_translate import UserError, load, train
from attn_translate.data.images import to_image
from attn_translate.inference.conversion import export
from attn_translate.inference.enlarging import apply_edit
from attn_translate.inference.models import Model
from attn_translate.inference.tiling import translate_tiled
from attn_translate.method.objective import GeneratorPass
from attn_translate.recipes.augmentation import AUGMENTATION_PARAMETERS, augmented, draw_augmentations
from attn_translate.recipes.catalogue import build_networks
from attn_translate.recipes.generators import BlendingGenerator
from attn_translate.resolving import resolve
from attn_translate.speed.tuned_step import make_trainer
from attn_translate.training.loop import save
from attn_translate.training.train import first_networks


def generator():
    return build_networks(resolve(**TINY | SMALL | {"discriminator": "patch"})).G


def written_out(raw, x, hold=False):
    mask = 1 / (1 + torch.exp(-(raw.detach() if hold else raw)[:, 6:]))
    return mask * (x + x * raw[:, 3:6] + raw[:, :3]) + (1 - mask) * x, mask


def test_the_masked_step_follows_its_equations():
    settings = resolve(**TINY, generator="edit", method="masked", tuned=False, mask_weight=2)
    n, x, y, total = build_networks(settings).initialise(0), noise(2, 3, 16, 16), noise(2, 3, 16, 16, seed=1), 0
    for G, D, F, real in (n.G, n.D_Y, n.F, x), (n.F, n.D_X, n.G, y):
        fake, mask = written_out(nn.Sequential(*G)(real), real)
        held, same = (written_out(nn.Sequential(*network)(real), real, hold=True)[0] for network in (G, F))
        again, area = written_out(nn.Sequential(*F)(held), held, hold=True)[0], mask.mean((1, 2, 3))
        total += ((D(fake) - 1) ** 2).mean() + 10 * (again - real).abs().mean() + 5 * (same - real).abs().mean()
        total += 2 * (((area / (1 - area)).log() + math.log(3)) ** 2).mean()
    moved = [p for name, p in n.named_parameters() if name[0] in "GF" and name.endswith("weight")]
    expected = torch.autograd.grad(total, moved)
    make_trainer(n, settings.model_copy(update={"batch_size": 2})).step(x, y, 0)
    for parameter, gradient in zip(moved, expected, strict=True):
        assert (parameter.grad - gradient).norm() < 1e-3 * gradient.norm()


def sampled(images, drawn):
    zoom, top, left, brightness, saturation = drawn.T
    share, window = 1 / (1 + zoom / 2), torch.zeros(len(images), 2, 3)
    window[:, 0, 0] = window[:, 1, 1] = share
    window[:, :, 2] = (2 * torch.stack([left, top], 1) - 1) * (1 - share[:, None])
    x = grid_sample(images, affine_grid(window, images.shape, True), padding_mode="border", align_corners=True)
    grey = x.mean(1, keepdim=True).expand_as(x)
    return torch.lerp(grey, x, saturation.view(-1, 1, 1, 1) + 0.5) + brightness.view(-1, 1, 1, 1) / 2 - 0.25


@given(
    st.integers(2, 40),
    st.integers(2, 40),
    st.lists(st.floats(0, 1), min_size=AUGMENTATION_PARAMETERS, max_size=AUGMENTATION_PARAMETERS),
)
def test_an_augmentation_is_what_torchs_sampler_gives(height, width, drawn):
    x, drawn = noise(2, 3, height, width), torch.tensor([drawn, drawn[::-1]])
    torch.testing.assert_close(augmented(x, drawn), sampled(x, drawn), atol=1e-4, rtol=0)


def test_the_step_with_augmentation_and_slack_follows_its_equations():
    settings = resolve(**TINY, method="cyclegan", augment=True, cycle_slack=0.4, identity_weight=0, batch_size=2)
    n, loud = build_networks(settings).initialise(0), torch.tensor([1, 0.1]).view(2, 1, 1, 1)
    x, y = loud * noise(2, 3, 16, 16), loud * noise(2, 3, 16, 16, seed=1)
    trainer = make_trainer(n, settings.model_copy(update={"tuned": False}))
    drawn, eq5, eq4 = draw_augmentations(settings, 0), 0, 0
    for i, (G, D, F, source, target) in enumerate([(n.G, n.D_Y, n.F, x, y), (n.F, n.D_X, n.G, y, x)]):
        over, under = (F(G(source)) - source).abs().mean((1, 2, 3))
        assert over > 0.4 > under
        eq5 += ((D(sampled(G(source), drawn[0, i])) - 1) ** 2).mean() + 10 * (over - 0.4) / 2
        eq4 += (
            ((D(sampled(target, drawn[1, i])) - 1) ** 2).mean() + (D(sampled(G(source), drawn[2, i])) ** 2).mean()
        ) / 2
    pairs = (eq5, n.G.stem[1].weight), (eq5, n.F.stem[1].weight), (eq4, n.D_X[0].weight), (eq4, n.D_Y[0].weight)
    expected = [torch.autograd.grad(loss, weight, retain_graph=True)[0] for loss, weight in pairs]
    trainer.step(x, y, 0)
    for (_, weight), gradient in zip(pairs, expected, strict=True):
        assert (weight.grad - gradient).norm() < 1e-3 * gradient.norm()
    assert not torch.equal(drawn, draw_augmentations(settings, 1))


@pytest.mark.parametrize("how", [{"tuned": False}, {"precision": "fp32"}, {"precision": "bf16"}], ids=str)
def test_muon_moves_the_inner_layers_and_adam_the_rest_on_one_schedule(how):
    settings = resolve(**TINY | how, steps=8, lr=1e-3, muon_lr=0.1)
    n, x = build_networks(settings).initialise(0), noise(1, 3, 16, 16)
    inner, outer = n.G.block1.body[1].weight, n.G.head[1].weight
    matrix, before = inner.detach().flatten(1).clone(), outer.detach().clone()
    make_trainer(n, settings).step(x, -x, 6)  # at half the rate
    matrix.grad = inner.grad.flatten(1)
    start = matrix.clone()
    torch.optim.Muon([matrix], lr=0.05, weight_decay=0, momentum=0.5, adjust_lr_fn="match_rms_adamw").step()
    assert (inner.flatten(1) - matrix).norm() < 0.15 * (start - matrix).norm()
    assert (outer - before).abs().median().item() == pytest.approx(5e-4, rel=0.01)


def test_the_map_through_the_frozen_features_against_finite_differences(random_resnet):
    n, x = first_networks(resolve(**TINY | SMALL)).double(), noise(1, 3, 16, 16, dtype=torch.float64)
    stages, h = list(n.G), 1e-6
    L = nn.Sequential(*stages[:4])(x).detach()

    def d(features):
        return n.D_Y(written_out(nn.Sequential(*stages[4:])(features), x)[0]).mean().detach()

    nudges = h * torch.eye(L.shape[1], dtype=L.dtype)[:, None, :, None, None]
    w = torch.stack([(d(L + nudge) - d(L - nudge)) / (2 * h) for nudge in nudges]) / L[0, 0].numel()
    expected, (found,) = torch.einsum("k,kij->ij", w, L[0]).relu(), GeneratorPass(n.G, n.D_Y, x).maps(["block1"])
    assert (found[0] - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("kind", ["draw", "edit"])
def test_a_mask_leaves_the_other_first_weights_as_they_are(kind):
    plain, masked = (
        build_networks(resolve(**TINY, generator=kind, method=method)).initialise(3).state_dict()
        for method in ("cyclegan", "masked")
    )
    assert all(torch.equal(value, masked[name][: len(value)]) for name, value in plain.items())


@given(st.integers(2, 12), st.integers(2, 12), st.sampled_from([16, 24]))
def test_tiles_of_an_edit_match_the_whole(rows, columns, tile):
    torch.manual_seed(0)
    x, network = noise(1, 3, 4 * rows, 4 * columns), generator()
    assert 127.5 * (translate_tiled(network, x, tile) - network(x)).abs().max() < 1


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 40), st.integers(0, 40), st.sampled_from([1, 100, 10**6]))
def test_an_edit_in_strips_is_the_edit_enlarged_whole(rows, columns, down, right, strip):
    edit, x = noise(6, rows, columns), noise(3, rows + down, columns + right, seed=1)
    gain, shift = torch.nn.functional.interpolate(edit[None], x.shape[1:], mode="bicubic")[0].chunk(2)
    torch.testing.assert_close(apply_edit(x, edit, strip), ((1 + gain) * x + shift).clamp(-1, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("edit", "masked"), [(True, False), (True, True), (False, True)])
def test_the_gain_and_shift_give_the_translation(edit, masked):
    network, x = BlendingGenerator(4, 1, edit, masked), noise(2, 3, 13, 18)
    gain, shift = network.gain_and_shift(x).chunk(2, 1)
    torch.testing.assert_close((1 + gain) * x + shift, network.trace(x).image)


@pytest.mark.parametrize("size", [(301, 200), (17, 900), (4000, 17)])
def test_a_large_photo_keeps_its_detail(size):
    network = BlendingGenerator(4, 1, edit=True, masked=False)
    nn.init.zeros_(network.head[1].weight)
    network.head[1].bias.data = torch.tensor([0.25, 0, 0, -0.5, 0, 0])  # red is halved, and raised by a quarter
    model, photo = Model({"AtoB": network}, {}, 16, "cpu"), to_image(noise(3, *size[::-1]))
    expected = np.asarray(photo, float) * [0.5, 1, 1] + [0.75 * 127.5, 0, 0]
    as_tensor = model.translate(torch.tensor(np.array(photo)).permute(2, 0, 1)).permute(1, 2, 0)
    for found in np.asarray(model.translate(photo)), as_tensor.numpy():
        assert np.abs(found - expected).max() <= 0.5
    assert np.abs(np.asarray(model.translate(photo, detail=False)) - expected).mean() > 20


def test_an_edit_in_onnx_stays_an_image(tmp_path):
    network, x = generator(), noise(1, 3, 19, 33)
    network.head[1].bias.data += 1
    path = export(Model({"AtoB": network}, {}, 16, "cpu"), tmp_path / "G.onnx")
    (found,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"image": x.numpy()})
    np.testing.assert_allclose(found, network(x).detach(), atol=1e-4)
    assert found.shape == x.shape and found.max() == 1


def test_only_the_first_step_needs_the_backbones_source(random_resnet, dataset, tmp_path, monkeypatch):
    values = TINY | SMALL | {"dataset": dataset, "steps": 4, "checkpoint_every": 2, "preset": "small", "pool_size": 0}
    whole = train(**values, run_dir=tmp_path / "whole")

    def save_and_stop(run, trainer, state, *more, **options):
        save(run, trainer, state, *more, **options)
        if state.step == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("attn_translate.training.loop.save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        train(**values, run_dir=tmp_path / "broken")
    monkeypatch.delattr("attn_translate.recipes.discriminators.resnet_weights")
    assert_identical(whole, train(**values, run_dir=tmp_path / "broken"))
    onward = train(**values | {"steps": 1}, init=whole, run_dir=tmp_path / "onward")
    torch.testing.assert_close(weights(onward)["D_X.backbone.stem.weight"], random_resnet.conv1.weight.detach())
    assert load(onward, "cpu").attention(noise(3, 5, 9)).size == (9, 5)


def test_a_backbone_that_cant_be_had_is_named_before_any_work(dataset, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise FileNotFoundError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    with pytest.raises(UserError, match="discriminator=patch"):
        train(dataset=dataset, preset="small", run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_model_of_another_kind_says_how_to_start_from_it(tiny_run, tmp_path):
    with pytest.raises(UserError, match="set generator=draw, mask=False, discriminator=patch"):
        train(**TINY | SMALL | {"blocks": 6}, init=tiny_run, run_dir=tmp_path / "run")
