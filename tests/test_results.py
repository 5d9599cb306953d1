"What a result keeps of its file: metadata, transparency, greyness, depth and frames."

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageSequence
from PIL.ExifTags import IFD, Base
from support import TINY, noise

from attn_translate import load, train, translate_files
from attn_translate.cli import main
from attn_translate.data.images import read_image, to_image

PHOTO = to_image(noise(3, 20, 24))
RAMP = np.arange(1024, dtype=np.uint16).reshape(32, 32)


@pytest.fixture(scope="module")
def model(tiny_run):
    return load(tiny_run, "cpu")


def pixels(image):
    return np.asarray(image, int)


def only_result(model, source, **options):
    (written,), failed = translate_files(model, source, source.parent / "out", overwrite=True, **options)
    assert not failed
    return written


def camera_exif():
    exif = Image.Exif()
    exif.update({Base.Copyright: "© Zoë".encode(), Base.Model: "X100", Base.Orientation: 6})
    exif[IFD.Exif] = {Base.DateTimeOriginal: "2020:02:20 10:00:00", Base.FNumber: 2.8, Base.MakerNote: b"a preview"}
    exif[IFD.GPSInfo] = {1: "N", 2: (51.0, 28.0, 38.0)}
    return exif


@pytest.mark.parametrize("target", ["png", "jpg", "webp", "tif"])
@pytest.mark.parametrize("source", ["jpg", "png", "tif"])
def test_exif_and_dpi_carry_over_without_the_place(model, tmp_path, source, target):
    tags = {"tiffinfo": dict(camera_exif())} if source == "tif" else {"exif": camera_exif().tobytes()}
    PHOTO.save(path := tmp_path / f"a.{source}", **tags, dpi=(254, 127), xmp=b"<exif:GPSLatitude/>")
    for gps in False, True:
        with Image.open(written := only_result(model, path, format=target, gps=gps)) as result:
            exif = result.getexif()
            assert result.size == (20, 24) and Base.Orientation not in exif
            assert (exif[Base.Copyright].encode("latin-1").decode(), exif[Base.Model]) == ("© Zoë", "X100")
            assert exif.get_ifd(IFD.Exif) == {Base.DateTimeOriginal: "2020:02:20 10:00:00", Base.FNumber: 2.8}
            assert exif.get_ifd(IFD.GPSInfo) == ({1: "N", 2: (51, 28, 38)} if gps else {})
            assert result.info.get("dpi", (127, 254)) == (exif[Base.XResolution], exif[Base.YResolution]) == (127, 254)
        assert b"GPSLatitude" not in written.read_bytes()


def test_a_thumbnail_is_left_behind(model, tmp_path):
    PHOTO.resize((8, 8)).save(thumbnail := io.BytesIO(), "JPEG")
    pointers = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in ((513, 44), (514, thumbnail.tell()))]
    exif = b"Exif\0\0II*\0" + struct.pack("<IHIH", 8, 0, 14, 2) + b"".join(pointers) + bytes(4) + thumbnail.getvalue()
    PHOTO.save(path := tmp_path / "a.jpg", exif=exif)
    assert Image.open(path).getexif().get_ifd(IFD.IFD1)[513] == 44
    assert only_result(model, path, format="jpg").read_bytes().count(b"\xff\xd8\xff") == 1


@given(st.integers(14, 200), st.integers(0, 255))
def test_damaged_exif_never_costs_the_result(model, tmp_path_factory, place, value):
    exif = bytearray(
        camera_exif().tobytes().replace(b"\x01\x12\x00\x03", b"\x01\x13\x00\x03")
    )  # without its orientation
    exif[place] = value
    PHOTO.save(path := tmp_path_factory.mktemp("exif") / "a.png", exif=bytes(exif))
    assert Image.open(only_result(model, path)).size == PHOTO.size


def test_a_long_caption_hides_no_stamp(model, tmp_path):
    exif = Image.Exif()
    exif[Base.ImageDescription] = 300 * "caption "
    PHOTO.save(path := tmp_path / "a.jpg", exif=exif)
    for _ in range(2):
        (written,), _ = translate_files(model, path, tmp_path / "out")
    assert Image.open(written).getexif()[Base.ImageDescription] == 300 * "caption "


@pytest.mark.parametrize("deep", [False, True])
def test_a_wide_gamut_photo_looks_the_same_at_strength_0(model, tmp_path, deep):
    adobe, values = imagecodecs.cms_profile("adobergb"), (pixels(PHOTO) // 4 + 100).astype(np.uint8)
    tifffile.imwrite(path := tmp_path / "a.tif", 257 * values.astype(np.uint16) if deep else values, iccprofile=adobe)
    expected = ImageCms.profileToProfile(Image.fromarray(values), io.BytesIO(adobe), ImageCms.createProfile("sRGB"))
    written = only_result(model, path, strength=0)
    assert "sRGB" in ImageCms.getProfileDescription(io.BytesIO(Image.open(written).info["icc_profile"]))
    assert np.abs(pixels(read_image(written)) - pixels(expected)).max() <= 1 < np.abs(pixels(expected) - values).max()
    assert written.suffix == (".tif" if deep else ".png")


@pytest.mark.parametrize("kind", ["png", "webp", "tif"])
def test_alpha_carries_over_and_hidden_colours_do_not(model, tmp_path, kind):
    alpha = np.tile(np.array([0, 100, 255], np.uint8).repeat(8), (20, 1))
    Image.fromarray(np.dstack([PHOTO, alpha])).save(path := tmp_path / "a.png")
    assert (pixels(Image.open(only_result(model, path, format=kind)))[..., 3] == alpha).all()
    unchanged = pixels(model.translate(path, strength=0))
    assert (unchanged[:, 8:, :3] == pixels(PHOTO)[:, 8:]).all() and (unchanged[:, :8, :3] == 255).all()
    assert pixels(Image.open(only_result(model, path, format="jpg")))[:, :8].min() > 250


@given(st.floats(0, 1))
def test_strength_mixes_the_input_and_the_translation(model, strength):
    mixed = (1 - strength) * pixels(PHOTO) + strength * pixels(model.translate(PHOTO))
    assert np.abs(pixels(model.translate(PHOTO, strength=strength)) - mixed).max() <= 1
    x = noise(3, 20, 24)
    torch.testing.assert_close(model.translate(x, strength=strength), x + strength * (model.translate(x) - x))


def test_strength_on_the_command_line(tiny_run, tmp_path):
    PHOTO.save(tmp_path / "a.png")
    assert (
        main(["translate", str(tiny_run.path), str(tmp_path / "a.png"), str(tmp_path / "b.png"), "--strength=0"]) == 0
    )
    assert Image.open(tmp_path / "b.png").tobytes() == PHOTO.tobytes()


def trained_on(tmp_path, b):
    "A model from colour photos to images like `b`."
    for name in "trainA", "trainB":
        (tmp_path / name).mkdir()
    PHOTO.save(tmp_path / "trainA/a.png")
    tifffile.imwrite(tmp_path / "trainB/b.tif", b)
    return load(train(**TINY, dataset=tmp_path, steps=1, run_dir=tmp_path / "run").weights_file, "cpu")


def test_a_grey_domain_gives_grey_results(tmp_path):
    model = trained_on(tmp_path, np.asarray(PHOTO.convert("L").convert("RGB")))
    assert Image.open(only_result(model, tmp_path / "trainA/a.png")).mode == "L"
    assert model.translate(PHOTO, "BtoA").mode == "RGB" and model.translate(PHOTO.convert("RGBA")).mode == "LA"
    assert model.translate(PHOTO, strength=0) == PHOTO
    assert not model.translate(noise(3, 16, 16)).diff(dim=0).any()


@pytest.mark.parametrize(("dtype", "low", "step"), [("uint16", 7500, 1), ("int16", -1000, 2), ("float32", -0.5, 0.01)])
def test_a_deep_domain_gives_values_in_its_own_range(tmp_path, dtype, low, step):
    model = trained_on(tmp_path, stored := (low + step * RAMP.astype(float)).astype(dtype))
    found = tifffile.imread(only_result(model, tmp_path / "trainA/a.png", precision="fp32"))
    shares = model.translate(torch.tensor(pixels(PHOTO)).permute(2, 0, 1) / 127.5 - 1)[0].numpy() / 2 + 0.5
    assert found.dtype == dtype and np.abs(found - (low + step * 1023 * shares)).max() <= 0.51 * step

    back = tifffile.imread(only_result(model, tmp_path / "trainB/b.tif", direction="BtoA"))
    assert back.shape == (32, 32, 3) and back.dtype == ("float32" if dtype == "float32" else "uint16")
    same = tifffile.imread(only_result(model, tmp_path / "trainB/b.tif", direction="BtoA", strength=0))
    np.testing.assert_allclose(same[..., 0], stored, atol=1e-5)


def test_a_16_bit_photo_keeps_its_levels_its_alpha_and_its_copyright(model, tmp_path):
    values = np.dstack([64 * RAMP + 1, 64 * RAMP.T, 65535 - 64 * RAMP, np.full_like(RAMP, 257 * 200)])[:20]
    tags = [(Base.Orientation, "H", 1, 6), (Base.Copyright, "s", 0, "© Zoë".encode())]
    tifffile.imwrite(path := tmp_path / "a.tif", values, extratags=tags, resolution=(300, 300), bigtiff=True)
    with tifffile.TiffFile(only_result(model, path, strength=0)) as result:
        assert (result.asarray() == np.rot90(values, -1)).all()
        assert result.pages[0].tags["Copyright"].value == "© Zoë" and result.pages[0].resolution == (300, 300)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_a_stack_stays_a_stack_with_its_spacing(model, tmp_path, dtype):
    stack = np.stack([np.rot90(64 * RAMP, turns) for turns in range(6)]).reshape(2, 3, 32, 32) >> 8 * (dtype == "uint8")
    about = {"axes": "TZYX", "spacing": 0.5, "unit": "um", "finterval": 2.0}
    tifffile.imwrite(path := tmp_path / "a.tif", stack.astype(dtype), imagej=True, resolution=(4, 4), metadata=about)
    with tifffile.TiffFile(only_result(model, path, strength=0)) as result:
        assert (result.asarray() == stack[..., None]).all() and result.series[0].axes == "TZYXS"
        assert about.items() - result.imagej_metadata.items() == {("axes", "TZYX")}
        assert result.pages[0].resolution == (4, 4)


@pytest.mark.parametrize("loop", [{}, {"loop": 0}, {"loop": 3}], ids=str)
@pytest.mark.parametrize(("source", "target"), [("gif", ".gif"), ("webp", ".webp"), ("png", ".webp")])
def test_an_animation_keeps_its_frames_timing_and_transparency(model, tmp_path, source, target, loop):
    frames = [Image.new("RGBA", (32, 16)) for _ in range(3)]
    for number, frame in enumerate(frames):
        frame.paste((80 * number, 100, 50, 255), (8 * number, 0, 8 * number + 8, 16))
    how = {"duration": [40, 500, 70], "disposal": 2 if source == "gif" else 0, "lossless": True} | loop
    frames[0].save(path := tmp_path / f"a.{source}", save_all=True, append_images=frames[1:], **how)
    written = only_result(model, path, strength=0)
    assert written.suffix == target and translate_files(model, path, written, strength=0).written == [written]
    with Image.open(written) as result:
        assert result.info.get("loop") == Image.open(path).info.get("loop")
        found = [frame.convert("RGBA") for frame in ImageSequence.Iterator(result)]
    assert [frame.info["duration"] for frame in found] == [40, 500, 70]
    for number, (before, after) in enumerate(zip(frames, found, strict=True)):
        assert (pixels(before) == pixels(after))[..., 3].all()
        assert np.abs(pixels(after) - pixels(before))[8, 8 * number + 4].max() <= 8
