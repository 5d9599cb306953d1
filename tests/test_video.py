"Videos: frames, timing, rotation, sound and steadiness."

import signal
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from support import GUIDED, contents, noise

from attn_translate import UserError, load, train, translate_files
from attn_translate.cli import main
from attn_translate.data.images import to_image
from attn_translate.inference.steadying import Steady
from attn_translate.jobs import Translation

SCENE = np.asarray(to_image(noise(3, 3, 4) / 2).resize((64, 48), Image.Resampling.BICUBIC))


@pytest.fixture(scope="module")
def model(tiny_run):
    return load(tiny_run, "cpu")


def write_clip(path, times=range(10), codec="libx264", sound="aac", scene=SCENE, turn=None, matrix=1, **tags):
    "`scene` at `times` in 25ths of a second, with a tone."
    with av.open(path, "w") as clip:
        clip.metadata.update(tags)
        height, width, _ = scene.shape
        video = clip.add_stream(codec, 25, {"crf": "0"}, width=width, height=height, bit_rate=10**7)
        video.codec_context.pix_fmt, video.codec_context.colorspace = "yuv444p" if width % 2 else "yuv420p", matrix
        if turn:
            video.set_display_rotation(*turn)
        audio = clip.add_stream(sound, 44100, layout="mono", bit_rate=64000)
        for time in times:
            frame = av.VideoFrame.from_ndarray(scene).reformat(
                format=video.codec_context.pix_fmt, dst_colorspace=matrix
            )
            frame.pts, frame.time_base = time, Fraction(1, 25)
            clip.mux(video.encode(frame))
        wave = np.sin(np.arange(1764 * (max(times) + 1)) * 2 * np.pi * 440 / 44100).astype(np.float32) / 2
        tone = av.AudioFrame.from_ndarray(wave[None], "fltp", "mono")
        tone.sample_rate, tone.pts = 44100, 0
        clip.mux([*audio.encode(tone), *audio.encode(), *video.encode()])
    return path


def frames(path):
    with av.open(path) as clip:
        return {round(frame.time, 3): frame.to_ndarray(format="rgb24").astype(int) for frame in clip.decode(video=0)}


def sound(path):
    with av.open(path) as clip:
        return np.concatenate([frame.to_ndarray()[0] for frame in clip.decode(audio=0)])


@pytest.mark.parametrize(("suffix", "matrix"), [(".mp4", 1), (".mov", 9), (".mkv", 6)])
def test_uneven_times_colours_and_sound_are_kept(model, tmp_path, suffix, matrix):
    source = write_clip(tmp_path / f"a{suffix}", [0, 1, 2, 7, 8, 20], matrix=matrix)
    for _ in range(2):  # an untouched result is replaced
        (written,), failed = translate_files(model, source, tmp_path / "out", strength=0, format="jpg")
    before, after = frames(source), frames(written)
    assert written.suffix == suffix and not failed and list(before) == list(after)
    assert all(np.abs(before[time] - after[time]).mean() < 3 for time in before)
    assert np.array_equal(sound(source), sound(written))
    assert av.open(written).duration == pytest.approx(av.open(source).duration, abs=2000)
    with pytest.raises(UserError, match="another model, direction or options"):
        translate_files(model, source, tmp_path / "out")


@pytest.mark.parametrize(
    ("turn", "shown"), [((-90,), np.rot90(SCENE, -1)), ((180,), SCENE[::-1, ::-1]), ((0, True), SCENE[:, ::-1])]
)
def test_a_phones_clip_comes_back_upright(model, tmp_path, turn, shown):
    translate_files(model, write_clip(tmp_path / "a.mov", turn=turn), tmp_path / "b.mp4", strength=0)
    assert np.abs(frames(tmp_path / "b.mp4")[0] - shown).mean() < 4
    assert next(av.open(tmp_path / "b.mp4").decode(video=0)).rotation == 0


@pytest.mark.parametrize(
    ("source", "how", "target"),
    [("a.wmv", {"codec": "wmv2", "sound": "wmav2"}, "b.mp4"), ("a.mp4", {"scene": SCENE[1:, 1:].copy()}, "b.webm")],
)
def test_sound_that_does_not_fit_is_encoded_anew(model, tmp_path, source, how, target):
    assert not translate_files(model, write_clip(tmp_path / source, range(25), **how), tmp_path / target).failed
    assert [frame.shape for frame in frames(tmp_path / target).values()] == 25 * [how.get("scene", SCENE).shape]
    tone = sound(tmp_path / target)
    assert np.abs(np.fft.rfft(tone)).argmax() * 48000 / len(tone) == pytest.approx(440, abs=2)
    assert len(tone) == pytest.approx(48000, rel=0.1)


@pytest.mark.parametrize("gps", [False, True])
def test_the_place_is_kept_only_when_asked_for(model, tmp_path, gps):
    source = write_clip(tmp_path / "a.mp4", copyright="© Zoë", comment="mine", location="+51.4770-000.0010/")
    translate_files(model, source, tmp_path / "b.mp4", gps=gps)
    tags = av.open(tmp_path / "b.mp4").metadata
    assert (tags["copyright"], "location" in tags) == ("© Zoë", gps) and tags["comment"].startswith("mine\n")


def test_broken_videos_are_named_and_the_rest_is_done(tiny_run, tmp_path, capsys):
    (source := tmp_path / "in").mkdir()
    Image.fromarray(SCENE).save(source / "live.jpg")
    whole = write_clip(source / "live.mkv", range(100)).read_bytes()
    (source / "cut.mkv").write_bytes(whole[: len(whole) // 4])
    (source / "text.mp4").write_text("no video")
    assert main(["translate", str(tiny_run.path), str(source), str(tmp_path / "out")]) == 1
    _, cut, text = capsys.readouterr().err.splitlines()
    assert "cut.mkv (its last" in cut and "text.mp4 (" in text and "restore it" in text
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["live.mkv", "live.png"]


def test_without_pyav_the_fix_is_named(model, tmp_path, monkeypatch):
    monkeypatch.setattr("attn_translate.data.video.find_spec", lambda _: None)
    (fault,) = translate_files(model, write_clip(tmp_path / "a.mp4"), tmp_path / "b.mp4").failed
    assert "pip install av" in fault


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_video_leaves_nothing(tiny_run, tmp_path, monkeypatch, number):
    source, seen = write_clip(tmp_path / "a.mp4", range(80)), []
    before = contents(tmp_path)

    def interrupted(_, image):
        seen.append(image)
        if len(seen) == 70:
            signal.raise_signal(number)
        return image

    monkeypatch.setattr(Steady, "__call__", interrupted)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts out ignoring it
    assert main(["translate", str(tiny_run.path), str(source), str(tmp_path / "b.mp4")]) > 128
    assert contents(tmp_path) == before


def test_a_guided_model_holds_a_still_scene_and_follows_a_cut(random_dinov2, dataset, tmp_path):
    model = load(train(**GUIDED, dataset=dataset, steps=1, run_dir=tmp_path / "run"), "cpu")
    steady, scene = Steady(model, Translation(precision="fp32")), np.tile(SCENE, (2, 4, 1))
    still = [steady(Image.fromarray(scene)) for _ in range(3)]
    assert still == 3 * [model.translate(Image.fromarray(scene), precision="fp32")]
    cut = Image.fromarray(np.full_like(scene, 255))
    assert np.abs(np.asarray(steady(cut), int) - model.translate(cut, precision="fp32")).max() <= 1


def test_frames_are_translated_as_images_are(model, tmp_path):
    source = write_clip(tmp_path / "a.mp4", scene=SCENE[1:, 1:].copy())  # odd sides keep the colours' resolution
    translate_files(model, source, tmp_path / "b.mp4", attention=True)
    first = Image.fromarray(frames(source)[0].astype(np.uint8))
    for name, expected in ("b.mp4", model.translate(first)), ("b.attention.mp4", model.attention(first)):
        found = frames(tmp_path / name)[0]
        assert np.abs(found - expected).mean() < np.abs(found - first).mean() / 4
