"FID, KID and the extractors, against other libraries. The networks have random weights, so nothing is downloaded."

import os
import re
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import scipy.linalg
import timm
import torch
import torch_fidelity
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import TINY, noise
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torch_fidelity.metric_kid import kid_features_to_metric

from attn_translate import UserError, evaluate, load, score, train, translate_files
from attn_translate.data.collection import Folder
from attn_translate.data.images import to_bytes
from attn_translate.jobs import Scoring
from attn_translate.scoring.detector import Detector, detector_score
from attn_translate.scoring.distances import Features, fid, kid
from attn_translate.scoring.extractors import LOADERS, Extractor
from attn_translate.scoring.score_tables import scores_table
from attn_translate.study.report import report

CPU = torch.device("cpu")


def frechet(x, y):
    "The trace of the matrix root is the sum of the singular values of the centred sets' product."
    a, b = ((rows - rows.mean(0)) / np.sqrt(len(rows) - 1) for rows in (x, y))
    return ((x.mean(0) - y.mean(0)) ** 2).sum() + (a**2).sum() + (b**2).sum() - 2 * scipy.linalg.svdvals(a @ b.T).sum()


@given(st.sampled_from([2, 7, 60, 1100]), st.sampled_from([2, 9, 50]), st.sampled_from([1, 16, 300]))
def test_distances_at_any_count(tmp_path_factory, n, m, width):
    folder, x, y = tmp_path_factory.mktemp("features"), noise(n, width), 0.3 + 2 * noise(m, width, seed=1)
    first, second = Features.write([x], n, folder / "x"), Features.write([y], m, folder / "y")
    assert fid(first, second) == pytest.approx(frechet(x.double().numpy(), y.double().numpy()), rel=1e-5)
    theirs = kid_features_to_metric(x.double(), y.double(), kid_subset_size=min(n, m), verbose=False)
    assert kid(first, second) == kid(first, second) == pytest.approx(theirs["kernel_inception_distance_mean"], rel=1e-9)
    assert fid(first, first) == pytest.approx(0, abs=1e-4)


def livened(network):
    "Random weights under which the features still depend on the image."
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.8, 1.2)
    return network.eval()


def test_the_standard_inception_path_is_torch_fidelitys(tmp_path, monkeypatch):
    torch.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.save({}, weights := tmp_path / "inception.pth")
        torch.save(livened(FeatureExtractorInceptionV3("", ["2048"], weights)).state_dict(), weights)
    for name, brightest in ("a", 120), ("b", 255):
        (tmp_path / name).mkdir()
        for i in range(4):
            Image.fromarray(np.random.default_rng(i).integers(0, brightest - 20 * i, (40, 40, 3), np.uint8)).save(
                tmp_path / name / f"{i}.png"
            )
    ours = score(
        tmp_path / "a", tmp_path / "b", extractor_weights=weights, image_size=40, precision="fp32", device="cpu"
    )
    theirs = FeatureExtractorInceptionV3("", ["2048"], weights)
    x, y = (
        torch_fidelity.utils.get_featuresdict_from_dataset(
            torch_fidelity.utils.prepare_input_from_descriptor({"input": str(tmp_path / name)}, verbose=False),
            theirs,
            4,
            False,
            True,
            False,
        )["2048"].double()
        for name in "ab"
    )
    assert ours["fid"] == pytest.approx(frechet(x.numpy(), y.numpy()), rel=1e-4)
    assert ours["kid"] == pytest.approx(
        kid_features_to_metric(x, y, kid_subset_size=4, verbose=False)["kernel_inception_distance_mean"], rel=1e-3
    )
    assert (ours["extractor"], ours["image_size"], ours["images"], ours["reference_images"]) == ("inception", 40, 4, 4)


def test_the_imagenet_inception_is_torchvisions_fed_as_pytorch_fid_feeds(tmp_path, monkeypatch):
    import torchvision
    from pytorch_fid import inception

    torch.manual_seed(0)
    network = livened(torchvision.models.inception_v3(init_weights=False))
    safetensors.torch.save_file(
        {k: v for k, v in network.state_dict().items() if "Aux" not in k}, path := tmp_path / "model.safetensors"
    )
    monkeypatch.setattr(inception, "_inception_v3", lambda **_: network)
    assert timm.models.get_pretrained_cfg("inception_v3.tv_in1k").mean == (0.5, 0.5, 0.5)  # pytorch-fid's own scaling
    images = to_bytes(noise(2, 3, 40, 40))
    theirs = inception.InceptionV3(use_fid_inception=False).eval()(images / 255)[0].flatten(1)
    for precision, error in ("fp32", 1e-4), ("bf16", 0.03):
        ours = Extractor("inception-imagenet", Scoring(extractor_weights=str(path), precision=precision), CPU)(images)
        assert (ours - theirs).norm() < error * theirs.norm()


def test_dinov2_is_fed_as_its_processor_feeds(tmp_path):
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    network = Dinov2Model(
        Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3)
    ).eval()
    network.save_pretrained(tmp_path)
    image = Image.radial_gradient("L").convert("RGB").resize((64, 64))
    processor = BitImageProcessor(
        size={"shortest_edge": 224}, image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225]
    )
    theirs = network(**processor(image, return_tensors="pt")).last_hidden_state[:, 0]
    ours = Extractor("dinov2", Scoring(extractor_weights=str(tmp_path), precision="fp32"), CPU)(
        torch.tensor(np.array(image)).permute(2, 0, 1)[None]
    )
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("name", LOADERS)
def test_weights_that_do_not_load_are_an_error(tmp_path, name):
    (tmp_path / "weights.pth").write_text("not weights")
    with pytest.raises(UserError, match=f"{name} can't be loaded.*extractor_weights, or choose another"):
        Extractor(name, Scoring(extractor_weights=str(tmp_path / "weights.pth")), CPU)


@pytest.mark.parametrize(("protocol", "parts"), [("test", ["test"]), ("all", ["test", "train"])])
def test_which_images_meet_which(dataset, tmp_path, mean_colour, protocol, parts):
    run = train(**TINY, dataset=dataset, steps=2, run_dir=tmp_path / "run")
    for found in evaluate(run, protocol=protocol):
        inputs, real = (
            torch.cat([batch for part in parts for batch in Folder(dataset / f"{part}{side}").batches(16)])
            for side in found["direction"][::3]
        )
        results = load(run, "cpu").translate(inputs, found["direction"])
        inputs, real, results = (to_bytes(images).double().mean((2, 3)).numpy() for images in (inputs, real, results))
        assert (found["protocol"], found["images"], found["reference_images"]) == (protocol, len(inputs), len(real))
        assert found["fid"] == pytest.approx(frechet(results, real), rel=1e-3)
        assert found["untranslated"]["fid"] == pytest.approx(frechet(inputs, real), rel=1e-4)
        assert (found["untranslated"]["source_share"], found["real"]["source_share"]) == (1, 0)
        assert found in run.scores


def test_real_features_are_cached_by_content(dataset, mean_colour):
    first = score(dataset / "testA", dataset / "testB", extractor="inception-imagenet", image_size=20)
    mean_colour.clear()
    assert (
        score(
            (dataset / "testA").rename(dataset / "moved"),
            dataset / "testB",
            extractor="inception-imagenet",
            image_size=20,
        )
        == first
    )
    assert not mean_colour
    Image.new("RGB", (20, 20)).save(dataset / "moved" / "0.png")
    assert (
        score(dataset / "moved", dataset / "testB", extractor="inception-imagenet", image_size=20)["fid"]
        != first["fid"]
    )
    assert sum(mean_colour) == 4


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_cut_off_cache_is_made_again(dataset, mean_colour, kept, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_TRANSLATE_CACHE", str(tmp_path / "cache"))
    first = score(dataset / "testA", dataset / "testB", extractor="inception-imagenet", image_size=20)
    for path in (tmp_path / "cache/features").iterdir():
        os.truncate(path, int(kept * path.stat().st_size))
    assert score(dataset / "testA", dataset / "testB", extractor="inception-imagenet", image_size=20) == first


def test_the_error_against_a_partner(dataset, tmp_path, mean_colour):
    for side, grey in ("A", 10), ("B", 40):
        for path in (dataset / f"test{side}").iterdir():
            path.unlink()
        for i in range(3):
            Image.new("RGB", (16, 16), (grey + 50 * i,) * 3).save(dataset / f"test{side}" / f"{i}_{side}.png")
    run = train(**TINY, dataset=dataset, steps=1, run_dir=tmp_path / "run")
    found, model = evaluate(run)[0], load(run, "cpu")
    results = [np.asarray(model.translate(dataset / "testA" / f"{i}_A.png", precision="fp32"), float) for i in range(3)]
    assert found["untranslated"]["partner_error"] == pytest.approx(30, abs=1e-3)
    assert found["partner_error"] == pytest.approx(
        np.mean([abs(result - 40 - 50 * i) for i, result in enumerate(results)]), abs=0.1
    )


class RedOrBlue(torch.nn.Module):
    "A detector whose one guess is the left half of the image: a horse if that is red, and a zebra if it is blue."

    config = SimpleNamespace(label2id={"N/A": 0, "horse": 1, "zebra": 2})

    def forward(self, x):
        red, _, blue = x[..., :180].mean((2, 3)).T
        logits = torch.stack([0 * red - 99, 9 * (red - 1), 9 * (blue - 1), 0 * red], 1)[:, None]
        return SimpleNamespace(logits=logits, pred_boxes=torch.tensor([0.25, 0.5, 0.5, 1]).expand(len(x), 1, 4))


def test_the_detectors_measures(tmp_path, monkeypatch):
    monkeypatch.setattr("attn_translate.scoring.detector.pretrained_detector", RedOrBlue)
    for i, colour in enumerate([(255, 0, 0), (0, 0, 0), (255, 0, 30), (255, 0, 60)]):
        Image.new("RGB", (256, 256), colour).save(tmp_path / f"{i}.png")

    class Swapping:  # swaps red and blue on the left unless there is no blue, and adds 12 levels of green on the right
        def translate(self, x, direction):
            left = torch.where(x[:, 2:, :, :128] > -1, x[..., :128].flip(1), x[..., :128])
            return torch.cat([left, x[..., 128:] + torch.tensor([0, 12 / 127.5, 0])[:, None, None]], 3)

        def maps_by_layer(self, x, direction):
            return {"stem": torch.ones(len(x), 2, 2), "block1": torch.tensor([[3.0, 1]]).expand(len(x), 1, 2)}

    found = detector_score(Swapping(), Folder(tmp_path), "AtoB", Detector(["horse", "zebra"], CPU))
    expected = {"searched_images": 4, "images": 3, "source_found": 1 / 3, "target_found": 2 / 3}
    expected |= {"change_outside_boxes": 4, "attention_in_boxes": 0.75, "box_area": 0.5}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert found["attention_by_layer"] == {"stem": 0.5, "block1": 0.75}
    assert found["per_image"] == {"image": [0, 2, 3], "source_found": [1, 0, 0], "spill": [4, 4, 4]}


def test_when_a_detector_is_used(dataset, tmp_path, monkeypatch, mean_colour, capsys):
    def offline():
        raise UserError("Offline.")

    run = train(**TINY, dataset=dataset.rename(tmp_path / "horse2zebra"), steps=1, run_dir=tmp_path / "run")
    monkeypatch.setattr("attn_translate.scoring.detector.pretrained_detector", offline)
    assert len(evaluate(run)) == 2 and "left out. Offline." in capsys.readouterr().err
    with pytest.raises(UserError, match="Offline"):
        evaluate(run, classes="horse,zebra")
    monkeypatch.setattr("attn_translate.scoring.detector.pretrained_detector", RedOrBlue)
    with pytest.raises(UserError, match="did you mean 'zebra'"):
        evaluate(run, classes="horse,zebras")
    assert len(evaluate(run, classes="none")) == 2
    found = evaluate(run, results_dir=tmp_path / "results")
    assert [(each["classes"][0], each["images"]) for each in found[2:]] == [("horse", 4), ("zebra", 5)]
    assert re.search(r"Area of the boxes \(share\) +0\.500", scores_table(found))
    assert "source_found" in run.summary() and report(preset="demo", outputs=tmp_path).tables


def test_a_grey_domain_is_scored_as_translate_makes_it(dataset, tmp_path, mean_colour):
    for path in dataset.glob("*B/*.png"):
        Image.open(path).convert("L").save(path)
    run = train(**TINY, dataset=dataset, steps=1, run_dir=tmp_path / "run")
    translate_files(load(run, "cpu"), dataset / "testA", tmp_path / "results", precision="fp32")
    features = {
        name: np.stack([np.asarray(Image.open(path).convert("RGB"), float).mean((0, 1)) for path in folder.iterdir()])
        for name, folder in [("ours", tmp_path / "results"), ("real", dataset / "testB")]
    }
    gap = features["ours"].mean(0) - features["real"].mean(0)
    assert evaluate(run)[0]["fid"] == pytest.approx(gap @ gap, rel=0.02)
