"Files and folders as people really have them."

import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import TINY

from attn_translate import UserError, train
from attn_translate.data.collection import Folder
from attn_translate.data.datasets import find_splits, open_dataset
from attn_translate.data.images import find_files, read_image

RAMP = Image.linear_gradient("L").resize((48, 32))
COLOUR = Image.merge("RGB", [RAMP, Image.linear_gradient("L").rotate(90).resize(RAMP.size), ImageOps.flip(RAMP)])


def distance(path, expected):
    image = read_image(path)
    assert (image.mode, image.size) == ("RGB", expected.size)
    return np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("name", "kind", "saved", "expected", "error"),
    [
        ("grey.jpg", None, RAMP, RAMP, 1),
        ("deep.png", None, Image.fromarray(np.asarray(RAMP, np.uint16) * 257), RAMP, 0),
        ("deep.tif", None, Image.fromarray(np.asarray(RAMP, np.uint16) * 257), RAMP, 0),
        ("cmyk.jpg", None, COLOUR.convert("CMYK"), COLOUR, 3),
        ("photo.webp", None, COLOUR, COLOUR, 4),
        ("IMG_1.HEIC", None, COLOUR, COLOUR, 5),
        ("UPPER CASE é.JPEG", None, COLOUR, COLOUR, 3),
        ("really-a-png.jpg", "PNG", COLOUR, COLOUR, 0),
        ("palette.gif", None, RAMP, RAMP, 0),
    ],
)
def test_formats(tmp_path, name, kind, saved, expected, error):
    saved.save(tmp_path / name, kind)
    assert find_files(tmp_path) == ([tmp_path / name], [])
    assert distance(tmp_path / name, expected) <= error


@pytest.mark.parametrize(
    ("orientation", "turn"), [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270"), (2, "FLIP_LEFT_RIGHT")]
)
def test_orientation(tmp_path, orientation, turn):
    exif = Image.Exif()
    exif[0x0112] = orientation
    COLOUR.transpose(Image.Transpose[turn]).save(tmp_path / "phone.jpg", exif=exif)
    assert distance(tmp_path / "phone.jpg", COLOUR) < 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_shows_white(tmp_path, mode):
    image = Image.new("RGBA", (2, 1), (0, 255, 0, 0))
    image.putpixel((1, 0), (0, 0, 0, 255))
    image.convert(mode).save(tmp_path / "cut-out.png")
    assert np.asarray(read_image(tmp_path / "cut-out.png")).tolist() == [[[255] * 3, [0] * 3]]


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    COLOUR.save(path := tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 15_000) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UserError, match=r"huge\.png.*250 megapixels"):
        read_image(path)


def test_litter_changes_nothing(dataset):
    before = open_dataset(str(dataset)).fingerprint()
    for name in "._0.png", ".hidden.png", "Thumbs.db", "__MACOSX/0.png", ".ipynb_checkpoints/0.png", "labels.csv":
        (path := dataset / "trainA" / name).parent.mkdir(exist_ok=True)
        path.write_bytes(b"litter")
    (dataset / "trainA" / "loop").symlink_to(dataset / "trainA")
    assert open_dataset(str(dataset)).fingerprint() == before


def test_every_broken_file_is_named_before_any_work(dataset, tmp_path):
    (dataset / "trainA" / "empty.jpg").touch()
    COLOUR.save(cut := dataset / "testB" / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"(?=.*empty\.jpg)(?=.*cut\.jpg)"):
        train(**TINY, dataset=dataset, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "names",
    [
        ("TrainA", "TrainB"),
        ("train_a", "train_b"),
        ("train/A", "train/B"),
        ("cats", "Dogs"),
        ("train/cats", "train/dogs"),
    ],
)
def test_layouts(tmp_path, names):
    for name in names:
        (tmp_path / name).mkdir(parents=True)
    assert find_splits(tmp_path) == {"trainA": tmp_path / names[0], "trainB": tmp_path / names[1]}


@pytest.mark.parametrize("form", ["{1}/{0}", "{0}/{1}", "{0}_{1}", "{1}-{0}"])
@pytest.mark.parametrize("held_out", ["test", "val", "Validation"])
def test_held_out_images_are_never_trained_on(dataset, tmp_path, form, held_out):
    expected = open_dataset(str(dataset))
    for name, split in expected.splits.items():
        shutil.copytree(split.folder, tmp_path / "other" / form.format(name[:-1].replace("test", held_out), name[-1]))
    found = open_dataset(str(tmp_path / "other"))
    assert [found.fingerprint(part) for part in ("train", "test")] == [
        expected.fingerprint(part) for part in ("train", "test")
    ]


def test_own_names_with_splits_inside_and_test_before_val(dataset, tmp_path):
    for animal, domain in ("cats", "A"), ("dogs", "B"):
        for split, origin in ("train", "train"), ("test", "test"), ("val", "train"):
            shutil.copytree(dataset / f"{origin}{domain}", tmp_path / "other" / animal / split)
    assert open_dataset(str(tmp_path / "other")).counts == {"trainA": 6, "trainB": 7, "testA": 4, "testB": 5}
    COLOUR.save(tmp_path / "other/cats/stray.png")
    with pytest.raises(UserError, match=r"stray\.png beside test"):
        open_dataset(str(tmp_path / "other"))


def test_a_test_folder_belongs_to_the_domain_of_its_name(tmp_path, capsys):
    for name in "train/cats", "train/dogs", "test/dogs", "test/zebras":
        (tmp_path / name).mkdir(parents=True)
    assert {name: path.name for name, path in find_splits(tmp_path).items()} == {
        "trainA": "cats",
        "trainB": "dogs",
        "testB": "dogs",
    }
    assert "zebras" in capsys.readouterr().err


def test_a_missing_domain_says_what_was_expected_and_found(dataset):
    (dataset / "trainB").rename(dataset / "zebras")
    with pytest.raises(UserError, match=r"no trainB: expected trainA and trainB.*zebras"):
        open_dataset(str(dataset))


def test_a_cached_photo_gives_the_same_pixels(tmp_path):
    COLOUR.resize((2400, 1600)).save(tmp_path / "large.jpg")
    folder = Folder(tmp_path)
    first = folder.load(0, 32)
    (tmp_path / "large.jpg").unlink()
    assert first.size == (48, 32) and folder.load(0, 32).tobytes() == first.tobytes()
