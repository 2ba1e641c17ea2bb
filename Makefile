# Written for GNU make 3.81 and BSD tools too, which is what a Mac has.
PYTHON ?= python3
# A Mac takes the newest torch, since each release mends some of its MPS kernels.
TORCH ?= $(if $(filter Darwin,$(shell uname)),torch,torch==2.13.0)
PY := .venv/bin/python
native = $(shell find $(1) -name '*.cpp' -o -name '*.h' -o -name '*.mm' -o -name '*.metal')
# Not a .clang-format in metal/, which holds only what the wheel carries.
KERNEL_STYLE := '{BasedOnStyle: InheritParentConfig, BinPackParameters: OnePerLine}'
clang_format = .venv/bin/clang-format $(1) $(call native,csrc tests) && \
  .venv/bin/clang-format $(1) --style=$(KERNEL_STYLE) $(call native,metal)

.PHONY: setup demo test verify lint format pages clean

# Importing the package rebuilds what changed.
setup: .venv/installed
	@$(PY) tools/preflight.py --build

.venv/installed: pyproject.toml
	@$(PYTHON) tools/preflight.py
	test -x $(PY) || $(PYTHON) -m venv .venv
	$(PY) -m pip install --quiet --upgrade 'pip>=24'
	$(PY) -m pip install --quiet --no-compile '$(TORCH)' --editable '.[dev]'
	touch $@

demo: setup
	$(PY) -m torch_metaltile

test: setup
	$(PY) -m pytest -n auto

verify: setup
	$(PY) -m torch_metaltile.manifest
	$(PY) -m tools.pages --check
	$(PY) -m mkdocs build --strict --quiet
	$(PY) -m pytest -n auto --dist loadfile -m slow
ifeq ($(shell uname),Linux)
	$(PY) -m tests.virtual_mps -m pytest -n auto --device mps
endif

lint: .venv/installed
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy
	.venv/bin/lint-imports --no-cache --no-logo
	@echo clang-format; $(call clang_format,--dry-run --Werror)
	@if command -v actionlint >/dev/null; then actionlint; else echo "actionlint not found: skipped"; fi

format: .venv/installed
	$(PY) -m ruff format --quiet
	$(PY) -m ruff check --fix --quiet
	@$(call clang_format,-i)

pages: setup
	$(PY) -m tools.pages

clean:
	rm -rf build dist site
