"Tables and verdicts, from made-up results whose answers are known."

import io
import json

import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from attn_translate import UserError
from attn_translate.config import resolve
from attn_translate.evidence import Evidence, Reporting, Sample
from attn_translate.report import report
from attn_translate.results import result_path
from attn_translate.tables import all_tables
from attn_translate.verdicts import verdicts


def store(outputs, dataset, method, values, **settings):
    for seed, value in enumerate(values):
        how = {
            "extractor": "inception-imagenet",
            "protocol": "test",
            "image_size": 64,
            "images": 4,
            "reference_images": 5,
        }
        measures = dict.fromkeys(["fid", "kid", "source_share", "noise_damage"], value) | {
            "per_image": {"spill": [1, 2, 3, 4]}
        }
        result = {
            "format_version": 1,
            "dataset": dataset,
            "settings": resolve(preset="small", method=method, seed=seed, **settings).recipe,
            "data": {"train": "x", "trainA": 6, "trainB": 7},
            "scores": [how | measures | {"direction": direction} for direction in ("AtoB", "BtoA")],
            "sheets": {},
            "log": {"step": [1], "seconds": [1], "lr": [1], "cycle_AtoB": [1]},
        }
        (path := result_path(outputs / "results", result)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))


def evidence(outputs):
    return Evidence(Reporting.parse({"outputs": outputs}))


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
        "198.0 ± 99.0",
        "-2.0 [-4.5, +0.5]",
        "27.94",
    )
    assert set(table.shown["Mean ± SD"][table.numbers["dataset"] == "apple2orange"]) == {"missing"}


def test_verdicts_follow_the_intervals(tmp_path):
    for dataset, shift in ("horse2zebra", -10), ("maps", 10):
        store(tmp_path, dataset, "cyclegan", [100, 200, 300])
        store(tmp_path, dataset, "attention", [100 + shift, 200.1 + shift, 300.2 + shift])
    found = verdicts(evidence(tmp_path)).shown
    assert list(found["Verdict"]) == [
        "supported",
        "supported",
        "contradicted",
        "contradicted",
        "inconclusive",
        "inconclusive",
        "supported",
    ]
    assert list(found["Comparisons"]) == [4, 2, 4, 8, 10, 0, 2]


def test_results_of_other_settings_never_share_a_table(tmp_path):
    store(tmp_path, "maps", "cyclegan", [1, 2])
    store(tmp_path, "maps", "attention", [1, 2], steps=7)
    with pytest.raises(UserError, match="steps was 7"):
        evidence(tmp_path)


def test_a_datasets_name_stays_text(tmp_path):
    store(tmp_path, name := r"=1+1|<b>$\oops$_", "cyclegan", [1, 2])
    report(outputs=tmp_path)
    md, tex, csv = ((tmp_path / "tables/small" / f"table-1.{kind}").read_text() for kind in ("md", "tex", "csv"))
    assert r"=1+1\|\<b\>\$\\oops\$\_" in md and r"\oops" not in tex
    assert f"'{name}" in set(pd.read_csv(io.StringIO(csv))["dataset"])
