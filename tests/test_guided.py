"The preset `guided`, on a DINOv2 and a ResNet with random weights."

import json

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import GUIDED, ROOT, assert_identical, losses, noise, signal_at, weights
from torchvision.transforms.functional import rgb_to_grayscale

from attn_translate import evaluate, load, train
from attn_translate.config import METHODS
from attn_translate.data.collection import Folder
from attn_translate.data.datasets import open_dataset
from attn_translate.download import hub_folder
from attn_translate.inference.conversion import export
from attn_translate.inference.loading import model_path
from attn_translate.inference.models import Model
from attn_translate.inference.tiling import translate_tiled
from attn_translate.inference.translation import translate_files
from attn_translate.options import UserError
from attn_translate.recipes.augmentation import augmented, shifted
from attn_translate.recipes.catalogue import build_networks
from attn_translate.recipes.guide import Colours, Guide
from attn_translate.recipes.trainer import blank_guides
from attn_translate.resolving import resolve
from attn_translate.speed.tuned_step import make_trainer
from attn_translate.training.checkpoints import Stopped
from attn_translate.training.guided_crops import GuidedStream, adapt_to_data

CPU = torch.device("cpu")


def generator(keep=True, **values):
    network = build_networks(resolve(**GUIDED | values)).initialise(0).G
    network.guide.weight.copy_(3 * noise(384, 33))
    network.guide.bias.fill_(0.3)
    network.adapt(Colours(), Colours() if keep else Colours(noise(3, 1, 1) / 4, torch.tensor(0.6)), keep)
    return network


def test_it_is_the_default_for_all_data_but_shapes():
    assert [resolve(dataset=name).preset for name in ("shapes", "photos", "maps")] == ["demo", "guided", "guided"]


@pytest.mark.parametrize("values", [*({"method": name} for name in METHODS), {"discriminator": "patch"}], ids=str)
def test_the_tuned_step_equals_the_plain_one(values, random_resnet):
    found, (x, y) = [], noise(2, 2, 3, 32, 32)
    for how in {"precision": "fp32"}, {"tuned": False}:
        settings = resolve(**GUIDED, **values, pool_size=3, **how)
        networks = build_networks(settings).initialise(0)
        for each in networks.G, networks.F:
            each.adapt(Colours(), Colours(), keeps_background=True)
        guides = [noise(*each.shape, seed=i).abs() for i, each in enumerate(blank_guides(networks, x))]
        terms = make_trainer(networks, settings).step(x, y, 0, guides)
        kernels = ([p.grad.flatten() for p in network.parameters() if p.ndim == 4] for network in networks.children())
        found.append((terms, [torch.cat(each) for each in kernels]))
    (terms, gradients), (expected_terms, expected) = found
    torch.testing.assert_close(terms, expected_terms, rtol=1e-2, atol=1e-5)
    assert terms["background_AtoB"] > 0
    assert all((a - b).norm() < 0.03 * b.norm() for a, b in zip(gradients, expected, strict=True))


def test_discriminators_take_their_share_of_the_learning_rate(random_resnet):
    settings = resolve(**GUIDED, muon_lr=0, disc_lr_ratio=0.25)
    networks, (x, y) = build_networks(settings).initialise(0), noise(2, 2, 3, 32, 32)
    before = {name: weight.detach().clone() for name, weight in networks.named_parameters()}
    make_trainer(networks, settings).step(x, y, 0, blank_guides(networks, x))
    for name, share in ("G.network.fine.weight", 1), ("D_Y.pixels.0.weight", 0.25):  # Adam's first step is its rate
        moved = (networks.get_parameter(name) - before[name]).abs().max().item()
        assert moved == pytest.approx(share * settings.lr, rel=1e-2)


def test_a_run_resumes_exactly_and_stores_no_frozen_network(random_dinov2, mean_colour, dataset, tmp_path, monkeypatch):
    values = GUIDED | {"dataset": dataset, "steps": 4, "log_every": 1}
    whole = train(**values, run_dir=tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, 1)
        train(**values, run_dir=tmp_path / "broken")
    assert_identical(whole, train(**values, run_dir=tmp_path / "broken"))
    assert len(losses(whole)) == 4 and sum(each.numel() for each in weights(whole).values()) < 300_000

    model, photo = load(whole, "cpu"), Image.open(dataset / "testA/0.png").resize((301, 77))
    assert model.translate(photo).tobytes() == load(whole, "cpu").translate(photo).tobytes()
    assert model.translate(photo).size == model.attention(photo).size == photo.size
    torch.testing.assert_close(model.attention_map(photo, layer="network.blocks.4"), model.attention_map(photo))
    assert [score["image_size"] for score in evaluate(whole)] == [48, 48]


@pytest.mark.parametrize(("background", "kept"), [("auto", False), ("change", False), ("keep", True)])
def test_red_and_blue_scenes_change_whole_unless_told_otherwise(background, kept, random_dinov2, dataset):
    settings = resolve(**GUIDED, background=background)
    networks = build_networks(settings).initialise(0)
    adapt_to_data(networks, open_dataset(str(dataset)), settings, CPU)
    assert networks.G.keeps_background == networks.F.keeps_background == kept
    red, blue = torch.tensor([[199.5, 49.5, 49.5], [49.5, 49.5, 199.5]]) / 127.5 - 1
    expected = torch.zeros(2, 3) if kept else torch.stack([red, blue])
    torch.testing.assert_close(networks.G.centres, expected, atol=0.03, rtol=0)
    torch.testing.assert_close(networks.F.centres, expected.flip(0), atol=0.03, rtol=0)


def test_one_flat_grey_image_a_domain_still_trains(random_dinov2, tmp_path):
    for name, grey in ("trainA", 0), ("trainB", 200):
        (tmp_path / "flat" / name).mkdir(parents=True)
        Image.new("L", (20, 31), grey).save(tmp_path / "flat" / name / "only.png")
    run = train(**GUIDED, dataset=tmp_path / "flat", steps=2, run_dir=tmp_path / "run")
    assert np.asarray(load(run, "cpu").translate(Image.new("L", (9, 9)))).mean() == pytest.approx(200, abs=5)


def test_a_crop_brings_its_own_part_of_the_guide(dataset, monkeypatch):
    ramp = np.add.outer(np.arange(48), 2 * np.arange(96)).astype(np.uint8)
    for path in (dataset / "trainA").iterdir():
        Image.fromarray(ramp).save(path)
    monkeypatch.setattr(Guide, "forward", lambda _, x: torch.nn.functional.avg_pool2d(x.float(), 2))
    stream = GuidedStream(open_dataset(str(dataset)).splits["trainA"], resolve(**GUIDED), 0, generator())
    crops, guides = (torch.cat(each) for each in zip(*map(stream.crop, range(20)), strict=True))
    torch.testing.assert_close(guides, torch.nn.functional.avg_pool2d(crops, 8), atol=0.005, rtol=0)
    assert {bool(crop[0, 0, 0] < crop[0, 0, -1]) for crop in crops} == {True, False}  # some are mirrored


@given(st.sampled_from([augmented, shifted]), st.integers(9, 20), st.integers(9, 20), st.integers(0, 99))
def test_augmenting_moves_the_foreground_with_the_image_and_never_recolours_it(augment, height, width, seed):
    grey, parameters = noise(2, 1, height, width, seed=seed), noise(2, 5, seed=seed).abs()
    neutral = torch.cat([parameters[:, :3], torch.full((2, 2), 0.5)], 1)
    expected = augment(grey.expand(-1, 3, -1, -1), neutral)[:, :1]
    torch.testing.assert_close(augment(grey.expand(-1, 4, -1, -1), parameters)[:, 3:], expected)


@pytest.mark.parametrize("values", [{}, {"keep": False}, {"method": "masked"}], ids=str)
def test_the_gain_and_shift_give_the_translation(values, random_dinov2):
    network, x = generator(**values), noise(2, 3, 32, 48)
    gain, shift = network.gain_and_shift(x).chunk(2, 1)
    torch.testing.assert_close((1 + gain) * x + shift, network.trace(x, *network.extra_inputs(x)).image)


@pytest.mark.parametrize(("part", "reader"), [("waves", "waves2"), ("components", "guide8")])
def test_leaving_an_input_out_is_cutting_its_layer_off(part, reader, random_dinov2):
    whole, without, x = generator(), generator(leave_out=part), noise(2, 3, 32, 48)
    assert not torch.allclose(without(x), whole(x))
    torch.nn.init.zeros_(getattr(whole.network, reader).weight)
    torch.testing.assert_close(without(x), whole(x))


def test_tiles_match_the_whole(random_dinov2):
    network, x = generator(keep=False), noise(1, 3, 160, 640)
    torch.testing.assert_close(translate_tiled(network, x, 128), network(x).detach(), atol=1e-4, rtol=0)


def test_onnx_holds_the_guide_has_free_sizes_and_makes_a_grey_domain_grey(random_dinov2, tmp_path):
    network, note = generator(), {"domains": {"B": {"grey": True}}}
    path = export(Model({"AtoB": network}, {}, 48, "cpu", note=note), tmp_path / "G.onnx")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for shape in (1, 3, 48, 48), (2, 3, 96, 32), (1, 3, 256, 384):
        x = noise(*shape)
        expected = rgb_to_grayscale(network(x).detach(), 3)
        np.testing.assert_allclose(session.run(None, {"image": x.numpy()})[0], expected, atol=1e-3)


def test_the_stored_guided_model_opens(random_resnet):
    model = load(ROOT / "tests/stored/guided-v1.safetensors", "cpu")
    stored = model.generators["BtoA"].network.fine.weight
    assert model.image_size == 48 and stored.shape == (28, 2, 3, 3) and stored.any()


@pytest.mark.parametrize("named", [True, False])
def test_a_run_begun_when_small_was_the_default_resumes(named, random_resnet, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("attn_translate.storage.runs.project_root", lambda: tmp_path)
    values = {"dataset": dataset, "steps": 3, "image_size": 24, "width": 4} | (
        {"run_dir": tmp_path / "r"} if named else {}
    )
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, 0)
        train(**values, preset="small")
    (config,) = tmp_path.rglob("config.json")
    newer = "crop_size", "disc_lr_ratio", "background", "background_weight", "leave_out"
    config.write_text(json.dumps({k: v for k, v in json.loads(config.read_text()).items() if k not in newer}))
    run = train(**values)
    assert (run.path, run.settings.preset, run.finished) == (config.parent, "small", True)


def test_offline_it_says_what_to_do_before_any_work(random_resnet, dataset, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise FileNotFoundError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    with pytest.raises(UserError, match=r"facebook/dinov2-small.*copy another machine's"):
        train(**GUIDED, dataset=dataset, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match=r"^Can't download facebook/dinov2-small"):
        translate_files(Model({"AtoB": generator()}, {}, 48, "cpu"), dataset / "testA", tmp_path / "out")


def test_a_frozen_network_with_another_hash_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "model.safetensors").write_bytes(b"abc")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: str(path))
    of_abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert hub_folder("some/model", [path.name], "", of_abc) == tmp_path
    path.write_bytes(b"abd")
    with pytest.raises(UserError, match="is not the some/model"):
        hub_folder("some/model", [path.name], "", of_abc)


def test_another_generator_names_the_preset_to_start_from():
    with pytest.raises(UserError, match="preset=small"):
        resolve(dataset="photos", generator="edit")


@pytest.mark.parametrize(
    ("name", "kept"), [("apple2orange", True), ("horse2zebra", True), ("maps", False), ("monet2photo", False)]
)
def test_a_shipped_model_is_small_and_translates_both_ways(name, kept, random_dinov2):
    model, x = load(name, "cpu"), noise(3, 32, 32)
    assert model_path(name).stat().st_size < 5e6 and model.note["step"] == model.note["settings"]["steps"]
    for direction, generator in model.generators.items():
        generator.guide.bias[0] = -100  # no foreground anywhere
        assert torch.allclose(model.translate(x, direction, scale="native"), x) == kept


def test_a_large_folder_is_decoded_only_where_a_run_uses_it(dataset, tmp_path, random_dinov2, monkeypatch):
    for i in range(3000):
        (dataset / f"trainA/more{i}.png").hardlink_to(dataset / "trainA/0.png")
    checked, later, phase, original = set(), set(), [], Folder.load

    def noted(self, index, side):
        if self.label == "trainA":
            (later if phase else checked).add(index)
        return original(self, index, side)

    monkeypatch.setattr(Folder, "load", noted)
    monkeypatch.setattr("attn_translate.training.guided_crops.SAMPLE", 8)
    monkeypatch.setattr(
        "attn_translate.training.train.adapt_to_data", lambda *given: (phase.append(1), adapt_to_data(*given))
    )
    train(**GUIDED, dataset=dataset, steps=5, run_dir=tmp_path / "run")
    assert len(later) > 10 and later <= checked and len(checked) < 2500
