"Translating, and models from and for other programs."

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import COMMAND, contents, noise
from torch.nn import functional as fn

from attn_translate import UserError, load
from attn_translate.data.collection import Folder
from attn_translate.data.images import read_image, to_image
from attn_translate.inference.conversion import export
from attn_translate.inference.models import Model
from attn_translate.inference.targets import output_names
from attn_translate.inference.tiling import translate_tiled
from attn_translate.inference.translation import translate_files


@pytest.fixture(scope="module")
def model(tiny_run):
    return load(tiny_run, "cpu")


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from(["model", "native", 20]))
def test_any_size_comes_back(model, width, height, scale):
    assert model.translate(Image.new("RGB", (width, height)), scale=scale).size == (width, height)
    assert model.translate(noise(3, height, width), "BtoA", scale=scale).shape == (3, height, width)
    assert model.attention(Image.new("RGB", (width, height))).size == (width, height)


def test_an_odd_size_is_not_shifted(model, monkeypatch):
    monkeypatch.setattr("attn_translate.inference.models.tuned_copy", lambda *_: torch.nn.Identity())
    x = noise(3, 67, 101)
    assert torch.equal(Model(model.generators, {}, 16, "cpu").translate(x, scale="native"), x)


def test_a_large_photo_is_translated_at_the_scale_of_training(model):
    photo = to_image(noise(3, 6, 8)).resize((1600, 1200), Image.Resampling.BICUBIC)
    small = model.translate(photo.resize((21, 16), Image.Resampling.BICUBIC), scale="native")
    assert model.translate(photo).tobytes() == small.resize(photo.size, Image.Resampling.BICUBIC).tobytes()


def test_the_default_precision_is_close_to_the_plain_network(model):
    image = to_image(x := noise(3, 32, 32))
    plain = np.asarray(to_image(model.generators["AtoB"](x[None])[0]), float)
    assert np.abs(np.asarray(model.translate(image, scale="native", precision="bf16")) - plain).mean() < 1


@given(st.integers(2, 16), st.integers(2, 16), st.sampled_from([16, 24, 40]))
def test_tiles_match_the_whole(model, rows, columns, tile):
    x, generator = noise(1, 3, 4 * rows, 4 * columns), model.generators["AtoB"]
    assert 127.5 * (translate_tiled(generator, x, tile) - generator(x)).abs().max() < 1


@given(
    st.sets(
        st.tuples(
            st.sampled_from(["a", "A", "a.jpg", "a.attention", "a-2", "a.page1", "d/a", "a.png/b"]),
            st.sampled_from([".png", ".jpg", ".PNG"]),
        )
    ),
    st.booleans(),
    st.randoms(),
)
def test_no_two_inputs_share_an_output(names, overlays, random):
    pages = {Path(stem + suffix): random.choice([1, 1, 2]) for stem, suffix in sorted(names)}
    outputs = output_names(pages, {path: random.choice([".png", ".png", ".tif"]) for path in pages}, overlays)
    folded = [str(name).casefold() for each in outputs.values() for page in each for name in page]
    assert len(set(folded)) == len(folded) == sum(pages.values()) * (1 + overlays)


def test_a_tree(model, tmp_path):
    (tmp_path / "trip").mkdir()
    for name in "a.jpg", "a.png", "trip/b.webp":
        Image.new("RGB", (9, 7)).save(tmp_path / name)
    (tmp_path / "broken.jpg").touch()
    before = contents(tmp_path)
    for _ in range(2):
        written, failed = translate_files(model, tmp_path, tmp_path / "out")
        assert [path.relative_to(tmp_path / "out").as_posix() for path in written] == [
            "a.jpg.png",
            "a.png",
            "trip/b.png",
        ]
        assert len(failed) == 1 and "broken.jpg" in failed[0]
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    ("source", "target"), [("in", "in"), ("in", "link"), ("in/a.png", "in/a.png"), ("in/a.png", "in"), ("in", "other")]
)
def test_nothing_of_the_users_is_overwritten(model, tmp_path, source, target):
    for name in "in", "other":
        (tmp_path / name).mkdir()
        Image.new("RGB", (9, 7)).save(tmp_path / name / "a.png")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="another"):
        translate_files(model, tmp_path / source, tmp_path / target)
    assert contents(tmp_path) == before


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for seed, name in enumerate(["a.png", "b.jpg"]):
        to_image(noise(3, 20, 24, seed=seed)).save(folder / name)
    return folder


@pytest.mark.parametrize("kind", ["png", "jpg", "webp", "tif"])
@pytest.mark.parametrize("change", ["model", "direction", "scale", "source", "pixels", "caption"])
def test_only_the_same_untouched_result_is_replaced(model, tiny_run, photos, tmp_path, kind, change):
    out, options = tmp_path / "out", {"format": kind}
    for _ in range(2):
        assert len(translate_files(model, photos, out, **options).written) == 2
    with Image.open(result := out / f"a.{kind}") as image:
        image.verify()
    if change == "model":
        model = load(tiny_run, "cpu")
        model.generators["AtoB"].head[1].bias.data += 0.1
    elif change == "source":
        Image.new("RGB", (24, 20)).save(photos / "a.png")
    elif change == "pixels":
        with Image.open(result) as image:
            image.rotate(180).save(result, exif=image.getexif().tobytes())
    elif change == "caption":
        result.write_bytes(result.read_bytes() + b"a caption")
    else:
        options[change] = {"direction": "BtoA", "scale": "native"}[change]
    before = contents(out)
    with pytest.raises(UserError, match=rf"a\.{kind} .*--overwrite"):
        translate_files(model, photos, out, **options)
    assert contents(out) == before
    translate_files(model, photos, out, **options, overwrite=True)
    assert result.read_bytes() != before[result]


def test_overwrite_never_replaces_an_input(model, photos):
    with pytest.raises(UserError, match="is an input"):
        translate_files(model, photos / "a.png", photos / "a.png", overwrite=True)


def test_earlier_results_are_inputs_only_when_they_are_the_source(model, photos, capsys):
    translate_files(model, photos / "a.png", photos / "zebra.png")
    for source, target in ("", "out"), ("", "out2"), ("out", "out/back"), ("out", "out/back2"), ("", "out3"):
        assert len(translate_files(model, photos / source, photos / target).written) == 2
    assert "earlier results: out/a.png" in capsys.readouterr().err
    assert Folder(photos).names == ["a.png", "b.jpg", "zebra.png"] and len(Folder(photos / "out2")) == 2


def test_nothing_is_left_out_silently(model, photos, tmp_path, capsys):
    frames = [to_image(noise(3, 16, 16, seed=seed)).convert("L") for seed in range(3)]
    for name in "stack.tif", "moving.gif":
        frames[0].save(photos / name, save_all=True, append_images=frames[1:])
    frames[0].save(photos / "raw.NEF", "TIFF")
    for name in "clip.mov", "notes.txt":
        (photos / name).touch()
    written, failed = translate_files(model, photos, tmp_path / "out", format="png")
    assert len(written) == 8 and "notes.txt" in capsys.readouterr().err
    assert len(failed) == 2 and "clip.mov (Invalid data" in failed[0] and "raw.NEF (a raw photo" in failed[1]
    for name in "stack", "moving":
        for page, frame in enumerate(frames, 1):
            assert read_image(tmp_path / f"out/{name}.page{page}.png").tobytes() == model.translate(frame).tobytes()
    with pytest.raises(UserError, match="several pages"):
        model.translate(photos / "stack.tif")


def test_mps_is_driven_from_one_thread(tiny_run, photos, tmp_path, monkeypatch):
    model, threads = load(tiny_run, "cpu"), set()
    model.device = torch.device("mps")
    monkeypatch.setattr(model, "edit", lambda *_: None)
    monkeypatch.setattr(model, "extra_inputs", lambda *_: [])
    monkeypatch.setattr(model, "generate", lambda x, _: threads.add(threading.current_thread()) or x)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    assert len(translate_files(model, photos, tmp_path / "out").written) == 2
    assert threads == {threading.current_thread()}


def test_a_run_folder_means_its_own_weights(model, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    export(model, run / "latest_net_G_A.pth")
    assert repr(load(run)) == "Model(AtoB and BtoA, trained at 16 px)"
    (run / "weights.safetensors").unlink()
    with pytest.raises(UserError, match=r"lost its weights\.safetensors"):
        load(run)


def test_files_that_clash_are_named(model, tmp_path):
    for name in "G_A", "G_B", "G_B_old":
        export(model, tmp_path / f"latest_net_{name}.pth")
    with pytest.raises(
        UserError, match=r"latest_net_G_B\.pth, latest_net_G_B_old\.pth could be the generator for BtoA"
    ):
        load(tmp_path)
    x, old = noise(3, 16, 16), load(tmp_path / "latest_net_G_B_old.pth", "cpu")
    assert torch.equal(old.translate(x, "BtoA", scale="native"), model.translate(x, "BtoA"))
    with pytest.raises(UserError, match="says AtoB, and the direction is BtoA"):
        export(model, tmp_path / "G_A.pth", "BtoA")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the size of files")
def test_a_full_disk_during_export(tiny_run, tmp_path):
    import resource

    ended = subprocess.run(
        [*COMMAND, "export", tiny_run, tmp_path / "G.pth"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert ended.stderr.startswith("Can't write") and ended.stderr.count("\n") == 1 and not list(tmp_path.iterdir())


def original_state(blocks, dropout, width=4):
    "A generator as the original code numbers it, and its function written out."
    second, c, end = 6 if dropout else 5, 4 * width, 10 + blocks
    shapes = {"1": (width, 3, 7, 7), "4": (2 * width, width, 3, 3), "7": (c, 2 * width, 3, 3)}
    shapes |= {f"{i}.conv_block.{j}": (c, c, 3, 3) for i in range(10, end) for j in (1, second)}
    shapes |= {f"{end}": (c, 2 * width, 3, 3), f"{end + 3}": (2 * width, width, 3, 3), f"{end + 7}": (3, width, 7, 7)}
    state = {}
    for i, (name, shape) in enumerate(shapes.items()):
        state[f"model.{name}.weight"] = 0.1 * noise(*shape, seed=i)
        state[f"model.{name}.bias"] = 0.1 * noise(shape[name in (f"{end}", f"{end + 3}")], seed=i)

    def conv(x, name, reflect=0, how=fn.conv2d, **options):
        return how(
            fn.pad(x, [reflect] * 4, "reflect"), state[f"model.{name}.weight"], state[f"model.{name}.bias"], **options
        )

    def function(x):
        x = fn.instance_norm(conv(x, 1, 3)).relu()
        for name in 4, 7:
            x = fn.instance_norm(conv(x, name, stride=2, padding=1)).relu()
        for i in range(10, end):
            x = x + fn.instance_norm(
                conv(fn.instance_norm(conv(x, f"{i}.conv_block.1", 1)).relu(), f"{i}.conv_block.{second}", 1)
            )
        for name in end, end + 3:
            x = fn.instance_norm(conv(x, name, how=fn.conv_transpose2d, stride=2, padding=1, output_padding=1)).relu()
        return conv(x, end + 7, 3).tanh()

    return state, function


@pytest.mark.parametrize(("blocks", "dropout", "old"), [(6, False, False), (9, False, True), (9, True, False)])
def test_the_original_layout_in_and_out(tmp_path, blocks, dropout, old):
    state, function = original_state(blocks, dropout)
    extra = {"model.2.running_mean": torch.ones(4), "model.2.running_var": torch.ones(4)} if old else {}
    torch.save(state | extra, tmp_path / "latest_net_G_B.pth", _use_new_zipfile_serialization=not old)
    model, x = load(tmp_path, "cpu"), noise(1, 3, 32, 40)
    torch.testing.assert_close(model.translate(x, "BtoA", scale="native"), function(x), rtol=0, atol=1e-4)
    exported = torch.load(export(model, tmp_path / "out.pth"), weights_only=True)
    torch.testing.assert_close(exported, original_state(blocks, dropout=False)[0], rtol=0, atol=0)


@pytest.mark.parametrize("new", [False, True])
def test_pickled_code_is_never_run(tmp_path, new):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model.1.weight": Code()}, tmp_path / "G.pth", _use_new_zipfile_serialization=new)
    with pytest.raises(UserError, match="would run code"):
        load(tmp_path / "G.pth")
    assert not (tmp_path / "ran").exists()


def test_onnx_has_free_sizes(model, tmp_path):
    session = onnxruntime.InferenceSession(
        export(model, tmp_path / "F.onnx", "BtoA"), providers=["CPUExecutionProvider"]
    )
    assert b".py" not in (tmp_path / "F.onnx").read_bytes()
    for count, height, width in (1, 16, 16), (2, 48, 28), (1, 67, 101):
        x = noise(count, 3, height, width)
        expected = model.generators["BtoA"](x).detach()
        np.testing.assert_allclose(session.run(None, {"image": x.numpy()})[0], expected, atol=1e-4)
