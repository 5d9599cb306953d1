"Images of more than 8 bits, and files with several pages."

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import TINY

from attn_translate import UserError, load, score, train
from attn_translate.data.collection import Folder
from attn_translate.data.datasets import open_dataset
from attn_translate.data.deep import DeepImage, shared_window
from attn_translate.data.images import read_image, read_pages

GREY = np.arange(256, dtype=np.uint16).reshape(16, 16)
RGB = np.dstack([GREY, GREY.T, 255 - GREY])


def pixels(image):
    return np.asarray(image, int)


@pytest.mark.parametrize(
    ("stored", "how", "expected"),
    [
        (65535 - 257 * GREY, {"photometric": "miniswhite"}, GREY),
        ((255 - GREY).astype(np.uint8), {"photometric": "miniswhite"}, GREY),
        (257 * GREY, {"compression": "lzw", "byteorder": ">"}, GREY),
        (GREY / 255, {}, GREY),
        (257 * RGB, {}, RGB),
        (257 * np.moveaxis(RGB, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
        (257 * np.rot90(RGB), {"extratags": [(274, "H", 1, 6)]}, RGB),
        (257 * np.dstack([0 * RGB, 255 - GREY]), {"extrasamples": ["unassalpha"]}, GREY),
    ],
)
def test_a_tiff_that_says_what_white_is(tmp_path, stored, how, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored, **how)
    assert (pixels(read_image(tmp_path / "a.tif")) == np.atleast_3d(expected)).all()


def test_true_12_bits(tmp_path):
    bits = np.unpackbits((GREY / 255 * 4095).round().astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:]
    tifffile.imwrite(path := tmp_path / "a.tif", GREY)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        page = tiff.pages[0]
        page.tags["BitsPerSample"].overwrite(12)
        page.tags["StripByteCounts"].overwrite(384)
        tiff.filehandle.seek(page.dataoffsets[0])
        tiff.filehandle.write(np.packbits(bits).tobytes())
    assert (pixels(read_image(path))[..., 0] == GREY).all()


@pytest.mark.parametrize(
    ("stored", "how", "cause"),
    [
        (np.zeros((4, 4, 6), np.uint8), {"photometric": "rgb", "planarconfig": "contig"}, "6 channels"),
        (np.zeros((4, 4, 2), np.uint16), {"photometric": "minisblack", "planarconfig": "contig"}, "2 channels"),
        (np.zeros((5, 8, 8), np.uint16), {"imagej": True, "metadata": {"axes": "CYX"}}, "5 channels"),
        (np.zeros((5, 8, 8), np.uint16), {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}}, "a volume"),
        (np.full((4, 4), np.nan, np.float32), {}, "NaN"),
        (7500 + GREY, {}, "from 7500 to 7755.*window=LOW,HIGH"),
    ],
)
def test_a_tiff_that_is_ambiguous(tmp_path, stored, how, cause):
    tifffile.imwrite(tmp_path / "a.tif", stored, **how)
    with pytest.raises(UserError, match=cause):
        read_image(tmp_path / "a.tif")


@given(st.integers(-2000, 30000), st.sampled_from([1, 4, 16]), st.sampled_from([np.int32, np.float32]), st.booleans())
def test_contrast_survives_any_offset_and_gain(offset, gain, dtype, dead_pixel):
    values = offset + gain * np.tile(GREY.astype(dtype), (2, 1))[..., None]
    values[-1, 5] += 10**6 * dead_pixel
    image = DeepImage(values, None)
    assert (pixels(image.to_8_bits(shared_window({"": image.extent()})))[:16] == GREY).all()


@pytest.fixture
def thermal(tmp_path):
    "A holds a cold and a hot image, and B one image of 12-bit colour."
    for name in "trainA", "trainB", "testA":
        (tmp_path / "thermal" / name).mkdir(parents=True)
    for name, offset in ("trainA/cold", 7500), ("trainA/hot", 7755), ("testA/hotter", 7900):
        tifffile.imwrite(tmp_path / f"thermal/{name}.tif", offset + GREY)
    (tmp_path / "thermal/trainB/a.png").write_bytes(imagecodecs.png_encode(16 * RGB))
    return tmp_path / "thermal"


def test_one_window_for_each_domain_from_its_training_images(thermal, tmp_path):
    found = open_dataset(str(thermal))
    assert found.windows == {"A": (7500, 8010), "B": (0, 4080)}
    assert np.abs(pixels(found.splits["trainA"].load(1, 16))[..., 0] - (255 + GREY) / 2).max() <= 0.5
    assert (pixels(found.splits["trainB"].load(0, 16)) == RGB).all()

    model = load(train(**TINY, dataset=thermal, steps=1, run_dir=tmp_path / "run").weights_file, "cpu")
    hotter = Image.fromarray(((400 + GREY) / 2).round().clip(0, 255).astype(np.uint8))
    assert model.translate(thermal / "testA/hotter.tif").tobytes() == model.translate(hotter).tobytes()
    own = model.translate(thermal / "testA/hotter.tif", window="7900,8155")
    assert own.tobytes() == model.translate(Image.fromarray(GREY.astype(np.uint8))).tobytes()
    with pytest.raises(UserError, match="all outside the window"):
        model.translate(thermal / "testA/hotter.tif", "BtoA")


def test_score_takes_one_window_for_both_folders(tmp_path, mean_colour):
    for name, offsets in ("a", [7500, 7500]), ("b", [7755, 7755]), ("c", [8520, 8520]):
        (tmp_path / name).mkdir()
        for i, offset in enumerate(offsets):
            tifffile.imwrite(tmp_path / name / f"{i}.tif", offset + GREY)
    for other, gap in ("b", 127.5), ("c", 204):  # the cache of a's features must follow the window
        found = score(tmp_path / "a", tmp_path / other, extractor="inception-imagenet", image_size=16)
        assert found["fid"] == pytest.approx(3 * gap**2, rel=1e-3)


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_every_page_is_an_image(tmp_path, name):
    frames = [Image.new("L", (8, 8), grey) for grey in (10, 120, 250)]
    frames[0].save(tmp_path / name, save_all=True, append_images=frames[1:], lossless=True)
    folder = Folder(tmp_path)
    assert [folder.load(index, 8).getpixel((0, 0))[0] for index in (1, 2, 0)] == [120, 250, 10] and len(folder) == 3


def test_previews_are_no_pages(tmp_path):
    image = Image.fromarray(RGB.astype(np.uint8))
    image.save(tmp_path / "phone.jpg", "MPO", save_all=True, append_images=[image.resize((4, 4))])
    with tifffile.TiffWriter(tmp_path / "scan.tif") as tiff:
        tiff.write(np.asarray(image)[::4, ::4], subfiletype=1)
        tiff.write(np.asarray(image))
    assert [read_image(path).size for path in tmp_path.iterdir()] == [(16, 16)] * 2


def test_a_stack_that_is_cut_short_is_named(tmp_path):
    frames = [Image.new("L", (64, 64), grey) for grey in range(5)]
    frames[0].save(path := tmp_path / "a.tif", save_all=True, append_images=frames[1:])
    path.write_bytes(path.read_bytes()[:10_000])
    with pytest.raises(UserError, match="cut off"):
        list(read_pages(path))
