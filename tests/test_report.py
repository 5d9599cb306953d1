"Tables and verdicts, from made-up results whose answers are known."

import io
import json

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT, contents

from attn_translate import UserError
from attn_translate.jobs import Reporting
from attn_translate.resolving import resolve
from attn_translate.storage.results import result_path
from attn_translate.study.figures import panels
from attn_translate.study.plots import Captioned
from attn_translate.study.report import report, report_tables
from attn_translate.study.statistics import Sample, StoredResults, seeds_for
from attn_translate.study.tables import all_tables, rounded
from attn_translate.study.verdicts import grounds, mask_table, spread_table, verdicts


def store(
    outputs, dataset, method, values, spill=(1, 2, 3, 4), extractor="inception-imagenet", detected=None, **settings
):
    for seed, value in enumerate(values):
        how = {
            "extractor": extractor,
            "protocol": "test",
            "image_size": 64,
            "images": 4,
            "reference_images": 5,
        }
        measures = dict.fromkeys(["fid", "kid", "source_share"], value) | {"per_image": {"spill": spill}}
        scores = [how | measures]
        if detected:
            counts = {"images": 4, "searched_images": 9, "classes": ["horse", "zebra"]}
            scores.append(how | {"extractor": "detr", "image_size": 256} | counts | detected(seed))
        result = {
            "format_version": 1,
            "dataset": dataset,
            "settings": resolve(**{"preset": "small"} | settings, method=method, seed=seed).recipe,
            "data": {"train": "x", "trainA": 6, "trainB": 7},
            "scores": [score | {"direction": direction} for score in scores for direction in ("AtoB", "BtoA")],
            "sheets": {},
            "hardware": {"name": "abacus" if method == "cyclegan" else "slide rule"},
            "log": {"step": [1], "seconds": [1], "lr": [1], "cycle_AtoB": [1]},
        }
        (path := result_path(outputs / "results", result)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))


def evidence(outputs):
    return StoredResults(Reporting.parse({"outputs": outputs}))


@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), min_size=2, max_size=8).filter(
        lambda rows: len({a - b for a, b in rows}) > 1
    )
)
def test_the_interval_is_scipys(rows):
    first, second = zip(*rows, strict=True)
    ours = Sample(dict(enumerate(first))) - Sample(dict(enumerate(second)))
    assert ours.interval() == pytest.approx(tuple(scipy.stats.ttest_rel(first, second).confidence_interval()))


def test_rows_pair_by_seed_and_show_what_is_missing(tmp_path):
    store(tmp_path, "horse2zebra", "cyclegan", [100, 200, 300, 999])
    store(tmp_path, "horse2zebra", "attention", [99, 198, 297])
    table = all_tables(evidence(tmp_path))["table-1"]
    row = table.shown.iloc[1]
    assert (row["Seeds"], row["Mean ± SD"], row["Difference [95% interval]"], row["The paper's †"]) == (
        "3 of 4",
        "198 ± 99",
        "-2.0 [-4.5, +0.5]",
        "27.94",
    )
    assert "only the seeds that both methods have" in table.notes[1]
    assert set(table.numbers["dataset"]) == {"horse2zebra"}
    assert list(all_tables(evidence(tmp_path))) == ["table-1", "table-shortcuts"]


@pytest.mark.parametrize(
    ("spread", "shown"),
    [(84.2, "84"), (7.31, "7.3"), (0.26, "0.3"), (0.026, "0.03"), (0.0026, "0.003"), (1e-16, "0.000")],
)
def test_a_small_spread_keeps_its_first_digit(spread, shown):
    assert rounded({"measure": "reconstruction_error", "sd": spread}, "{}", "sd") == shown


def test_verdicts_follow_the_intervals(tmp_path):
    for dataset, shift in ("horse2zebra", -10), ("maps", 10):
        store(tmp_path, dataset, "cyclegan", [100, 200, 300], spill=[1] * 100)
        store(tmp_path, dataset, "attention", [100 + shift, 200.1 + shift, 300.2 + shift], spill=[1] * 100)
    found = verdicts(evidence(tmp_path)).shown
    assert [(row.Claim[:2], row.Verdict, row.Comparisons) for row in found.itertuples()] == [
        ("1.", "supported", 4),
        ("1,", "supported", 2),
        ("2.", "contradicted", 4),
        ("3.", "contradicted", 4),
        ("3,", "supported", 1),
        ("4.", "inconclusive", 0),
        ("5.", "inconclusive", 0),
        ("6.", "supported", 2),
    ]


@pytest.mark.parametrize(("wobble", "expected"), [(6, "not reproduced at this scale"), (7, "inconclusive")])
def test_a_verdict_says_no_once_the_papers_gain_is_outside_the_interval(tmp_path, wobble, expected):
    store(tmp_path, "horse2zebra", "cyclegan", [100, 100, 100])
    store(tmp_path, "horse2zebra", "attention", [100 - wobble, 100, 100 + wobble])
    row = verdicts(evidence(tmp_path)).shown.set_index("Claim").loc["3, primary comparison: horse to zebra"]
    assert row["Verdict"] == expected  # the interval reaches 2.484 wobbles, and the paper gains 17 of 100
    assert row["Seeds to decide"] == {6: "", 7: "4"}[wobble]


def test_seeds_that_agree_on_a_count_by_chance_decide_nothing(tmp_path):
    store(tmp_path, "horse2zebra", "cyclegan", [2 / 4, 3 / 4])
    store(tmp_path, "horse2zebra", "attention", [1 / 4, 2 / 4])
    found = verdicts(evidence(tmp_path)).shown.set_index("Claim")
    row = found.loc["3, primary comparison: horse to zebra"]
    assert (row["Verdict"], row["Seeds to decide"]) == ("inconclusive", "7")  # the first n whose t is below its root
    assert found["Verdict"].iloc[-1] == "inconclusive"  # four images can't show that a failure is rarer than 1 in 20


@given(st.floats(0.3, 3))
def test_that_many_seeds_find_the_gain_four_times_in_five(gain):
    def power(seeds):
        draws = np.random.default_rng(0).normal(gain, 1, (2000, seeds))
        return (scipy.stats.ttest_1samp(draws, 0, axis=1, alternative="greater").pvalue < 0.025).mean()

    assert power(seeds := seeds_for(gain, 1)) > 0.77 and power(seeds - 1) < 0.83


def test_a_detector_decides_claims_3_5_and_6(tmp_path):
    def detected(found, spill, images):
        layers = {"attention_by_layer": {"stem": 0.7, "block1": 0.4}}
        return lambda seed: {"source_found": found, "per_image": {"image": images, "spill": spill}} | layers

    store(tmp_path, "horse2zebra", "cyclegan", [1, 2], detected=detected(0.5, [1, 1, 1, 8], [0, 2, 5, 8]))
    store(tmp_path, "horse2zebra", "attention", [1, 2], detected=detected(0.2, [1, 9, 1, 1, 11], [0, 1, 2, 5, 8]))
    table = grounds(evidence(tmp_path))
    rows = table.numbers.query("direction == 'AtoB'").set_index("for").loc[["Claim 3", "Claim 5", "Claim 6"]]
    assert list(rows["measure"]) == ["source_found", "attention_in_boxes", "amplified"]
    assert list(rows["difference"]) == pytest.approx([-0.3, 0.3, 1 / 4 - 0.05])
    assert "detr finds the horse in 4 of 9 test images at 256 px" in table.notes[-1]
    first = all_tables(evidence(tmp_path))["table-shortcuts"].numbers.iloc[0]
    assert (first["measure"], first["extractor"], first["image_size"]) == ("source_found", "detr", 256)


def test_failures_that_a_second_seed_amplifies_too_are_not_the_terms(tmp_path):
    def detected(seed):
        return {"per_image": {"image": [0, 1, 2, 3], "spill": [1, 1, 1, [8, 20][seed]]}}

    for method in "cyclegan", "attention":
        store(tmp_path, "horse2zebra", method, [1, 2], detected=detected)
    row = grounds(evidence(tmp_path)).numbers.iloc[-1]
    assert [row["first_mean"], row["difference"]] == pytest.approx([1 / 8, -0.05])


def test_dinov2s_distances_are_not_called_fid_or_set_beside_the_papers(tmp_path):
    store(tmp_path, "horse2zebra", "cyclegan", [1, 2], extractor="dinov2")
    table = all_tables(StoredResults(Reporting.parse({"outputs": tmp_path, "extractor": "dinov2"})))["table-1"]
    assert set(table.shown["Measure"]) == {"FD", "KD", ""} and "The paper's †" not in table.shown
    assert r"\caption{Datasets with" in table.latex("one") and r"\label{tab:one}" in table.latex("one")


def test_an_unnamed_preset_is_the_studys_where_the_folder_has_it(tmp_path, monkeypatch):
    def reported(**options):
        return report(outputs=tmp_path, **options).tables["verdicts"].title.split()[-1]

    monkeypatch.setattr("attn_translate.study.report.report_figures", lambda results: {})
    store(tmp_path, "horse2zebra", "cyclegan", [1])
    assert reported() == "small"
    store(tmp_path, "horse2zebra", "cyclegan", [1], extractor="dinov2", preset="strict")
    assert [reported(), reported(preset="small"), reported(extractor="inception-imagenet")] == [
        "strict",
        "small",
        "small",
    ]
    assert {path.name for path in (tmp_path / "tables").iterdir()} == {"small", "strict-dinov2"}


def test_the_comparisons_are_those_of_the_verdicts(tmp_path):
    store(tmp_path, "horse2zebra", "cyclegan", [100, 200, 300])
    store(tmp_path, "horse2zebra", "attention", [99, 198, 297], spill=[1, 2, 3, 6])
    store(tmp_path, "horse2zebra", "attention-4-blocks", [110, 210])
    table = grounds(evidence(tmp_path))
    rows = table.numbers.query("direction == 'AtoB'").set_index(["for", "second"]).sort_index()
    assert list(rows.loc["Claim 1", "cyclegan"]["difference"]) == [-2, -2]
    assert rows.loc["Claim 4"].loc["attention-4-blocks", ["pairs", "first_mean", "second_mean"]].tolist() == [
        2,
        148.5,
        160,
    ]
    assert rows.loc["Claim 6"]["difference"].item() == pytest.approx(1 / 4 - 0.05)
    assert table.notes[-1].endswith("slide rule (attention, attention-4-blocks) and abacus (cyclegan).")


def test_gains_and_gaps_are_shares_of_cyclegans_fid(tmp_path):
    store(tmp_path, "horse2zebra", "cyclegan", [90, 110])
    store(tmp_path, "horse2zebra", "attention", [87, 105])
    row = spread_table(evidence(tmp_path)).shown.iloc[0].tolist()
    assert row == ["Horse → Zebra", 2, "20.0%", "-4.0% [-16.7%, +8.7%]", "-17.0%"]  # 27.94 for 33.66


def test_a_change_is_a_share_of_the_seeds_that_it_was_measured_on(tmp_path):
    store(tmp_path, "horse2zebra", "cyclegan", [100, 100, 400])
    store(tmp_path, "horse2zebra", "attention", [110, 130])
    assert spread_table(evidence(tmp_path)).numbers["change"][0] == pytest.approx(0.2)


def test_the_mask_is_judged_on_cyclegans_failures(tmp_path):
    for method, spill in ("cyclegan", [1, 9, 1, 1]), ("attention", [50, 8, 1, 1]), ("attention-masked", [1, 3, 70, 1]):
        store(tmp_path, "horse2zebra", method, [1, 2], spill=spill)
    assert mask_table(evidence(tmp_path)).shown["Means"][0] == "3.0, 8.0"


def test_results_of_other_settings_never_share_a_table(tmp_path):
    store(tmp_path, "maps", "cyclegan", [1, 2])
    store(tmp_path, "maps", "attention", [1, 2], steps=7)
    with pytest.raises(UserError, match="steps was 7"):
        evidence(tmp_path)


def test_a_changed_method_is_not_the_papers(tmp_path):
    store(tmp_path, "horse2zebra", "cyclegan", [100, 200], attention_gradient="full")  # which it doesn't use
    store(tmp_path, "maps", "cyclegan", [100, 200])
    for dataset in "horse2zebra", "maps":
        store(tmp_path, dataset, "attention", [1, 2], attention_weight=50, mask=True)
    home = tmp_path / "results/maps/small" / (label := "attention+attention_weight=50+mask=true")
    (home / "seed0.AtoB.jpg").touch()
    before = contents(tmp_path)
    home.rename(home.with_name("attention"))  # where version 0.1.0 filed it
    tables = all_tables(evidence(tmp_path))
    assert contents(tmp_path) == before
    for name in "table-2", "table-3":
        means = tables[name].numbers.groupby("method")["mean"].max()
        assert means.dropna().to_dict() == {"cyclegan": 150, label: 1.5}


def test_a_changed_preset_is_noted(tmp_path):
    store(tmp_path, "maps", "cyclegan", [1, 2], augment=False, lr=1e-3)
    assert "3,000 steps with augment=false, lr=0.001 on" in all_tables(evidence(tmp_path))["table-2"].notes[-2]


def test_a_datasets_name_stays_text(tmp_path):
    store(tmp_path, name := r"=1+1|<b>$\oops$_", "cyclegan", [1, 2])
    report(outputs=tmp_path)
    md, tex, csv = ((tmp_path / "tables/small" / f"table-1.{kind}").read_text() for kind in ("md", "tex", "csv"))
    assert r"=1+1\|\<b\>\$\\oops\$\_" in md and r"\oops" not in tex
    assert f"'{name}" in set(pd.read_csv(io.StringIO(csv))["dataset"])


def test_large_photographs_keep_every_pixel_in_a_jpeg(tmp_path):
    tile = Image.new("RGB", (256, 256), "red")
    path = Captioned(panels(2 * [("A task", {"input": [tile]})]), "Figure 1. <b>").save(tmp_path / "figure-1")
    red = (np.abs(np.asarray(Image.open(path), int) - [255, 0, 0]).max(2) < 100).sum()
    assert red == pytest.approx(2 * 256**2, rel=0.03)
    assert {each.suffix for each in tmp_path.iterdir()} == {".jpg", ".md", ".tex"}
    assert path.with_suffix(".md").read_text() == "![figure-1](figure-1.jpg)\n\nFigure 1. \\<b\\>\n"


@pytest.mark.parametrize("place", ["demo", "small", "small-dinov2", "guided-dinov2", "strict", "strict-dinov2"])
def test_the_committed_tables_are_those_of_the_committed_results(place, tmp_path):
    preset, _, extractor = place.partition("-")
    for name, table in report_tables(StoredResults(Reporting(preset=preset, extractor=extractor or None))).items():
        table.save(tmp_path / place / name)
    rebuilt, committed = (
        {path.name: text for path, text in contents(folder).items()}
        for folder in (tmp_path, ROOT / "outputs/tables" / place)
    )
    assert rebuilt == committed


def test_the_follow_ups_committed_table_is_that_of_its_results(tmp_path):
    outputs = ROOT / "outputs/unaugmented"
    found = StoredResults(Reporting.parse({"outputs": outputs, "extractor": "dinov2"}))
    assert {result["settings"]["augment"] for result in found.records} == {False}
    grounds(found).save(tmp_path / "small-dinov2/comparisons")
    for name in "comparisons.md", "comparisons.csv", "comparisons.tex":
        assert (tmp_path / "small-dinov2" / name).read_bytes() == (outputs / "tables/small-dinov2" / name).read_bytes()
