PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

# The install compiles nothing, so each module must be allowed to keep its bytecode when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo report test lint test-notebooks test-package

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("This needs Python 3.11 or newer, and $(PYTHON) is %d.%d; name a newer one, as in: make demo PYTHON=python3.12" % sys.version_info[:2])'
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --no-compile -e '.[dev]'
	touch $@

demo: install
	.venv/bin/papermill nbs/train.ipynb out.ipynb -p seed 43
	@echo "The pictures are in out.ipynb and in outputs/runs/shapes/demo/attention/seed43/samples/."

report: install
	.venv/bin/papermill nbs/report.ipynb out.ipynb -p preset demo
	.venv/bin/papermill nbs/report.ipynb out.ipynb -p preset small
	.venv/bin/papermill nbs/report.ipynb out.ipynb -p preset small -p extractor dinov2
	.venv/bin/papermill nbs/report.ipynb out.ipynb -p preset small -p extractor dinov2 -p outputs outputs/unaugmented
	.venv/bin/papermill nbs/report.ipynb out.ipynb -p preset guided -p extractor dinov2
	.venv/bin/papermill nbs/report.ipynb out.ipynb -p preset strict
	.venv/bin/papermill nbs/report.ipynb out.ipynb

test: install
	$(MAKE) -j2 lint test-notebooks
	$(MAKE) test-package

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-notebooks: install
	OMP_NUM_THREADS=1 .venv/bin/nbdev_test

# pytest includes the check that attn_translate/ is what the notebooks export. Some tests take two threads while other
# tests keep the cores busy, and they are ten times slower if OpenMP spins as it waits.
test-package: install
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive .venv/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal
