"The entry notebooks as JupyterLab runs them: the kernel starts in nbs/, and cells are edited and run again."

import re
import shutil

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from support import ROOT, TINY

from attn_translate.storage.runs import Run


class Notebook:
    def __init__(self, name, project):
        cells = nbformat.read(ROOT / f"nbs/{name}.ipynb", 4).cells
        self.imports, self.parameters, self.work = (cell.source for cell in cells if cell.cell_type == "code")
        self.manager, self.client = start_new_kernel(cwd=str(project / "nbs"), startup_timeout=300)

    def run(self, *cells):
        "What the cells show, with an error as its message and a picture as <image>."
        shown = []

        def note(message):
            content = message["content"]
            data = content.get("data", {})
            picture = any(kind.startswith("image/") for kind in data)
            shown.append(
                "<image>" if picture else content.get("text") or content.get("evalue") or data.get("text/plain", "")
            )

        for cell in cells:
            self.client.execute_interactive(cell, output_hook=note, timeout=300)
        return "\n".join(shown)

    def given(self, **values):
        return "\n".join([self.parameters, *(f"{name} = {value!r}" for name, value in values.items())])


@pytest.fixture
def notebook(tmp_path):
    (tmp_path / "nbs").mkdir()
    shutil.copy(ROOT / "settings.ini", tmp_path)
    opened = []
    yield lambda name: opened.append(Notebook(name, tmp_path)) or opened[-1]
    for each in opened:
        each.client.stop_channels()
        each.manager.shutdown_kernel(now=True)


def test_training_and_scoring_with_edits(notebook, dataset, tmp_path):
    train, values = notebook("train"), TINY | {"steps": 2}
    shown = train.run(
        train.imports, train.given(**values, dataset="pets", attention_weight=0, run_dir="runs/a"), train.work
    )
    assert shown.count("<image>") == 2 and Run(tmp_path / "runs/a").config["data"]["trainB"] == 7

    mistyped = train.given(**values, sed=1, run_dir="runs/b")
    for cells in [mistyped, train.work], [train.work], [train.imports, mistyped, train.work]:
        assert "did you mean 'seed'" in (shown := train.run(*cells)) and "<image>" not in shown

    shown = train.run(train.given(**values, run_dir="runs/b"), train.work)
    assert Run(tmp_path / "runs/b").settings.attention_weight == 1
    assert "already finished" in train.run("mine = 3", train.work)

    evaluate, printed = notebook("evaluate"), re.search(r"^(\S+): 2 steps", shown, re.MULTILINE)[1]
    shown = evaluate.run(evaluate.imports, evaluate.given(run_dir=printed), evaluate.work, evaluate.work)
    assert shown.count("Coat left") == shown.count("<image>") == 2
    assert not list((tmp_path / "nbs").iterdir())
