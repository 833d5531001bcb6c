PYTHON_VERSION := $(shell cat .python-version)
# The GPU targets run in the active environment, since that is where the GPU's libraries are; without one, in .venv.
GPU_PYTHON ?= $(if $(VIRTUAL_ENV),$(VIRTUAL_ENV)/bin/python,$(if $(wildcard .venv/installed),.venv/bin/python,python3))
BIN := .venv/bin
FLOWER_PYTHON := .venv-flower/bin/python
FLOWER_TESTS := tests/federation/test_flower*.py
PRINT_SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: demo lint test test-core test-flower test-gpu gpu-report benchmark

demo: .venv/installed
	$(BIN)/edgediag demo

lint: .venv-flower/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --python-executable $(FLOWER_PYTHON)
	$(BIN)/lint-imports

# Flower's tests mostly wait for their servers, so they run beside the others.
test: lint
	$(MAKE) --no-print-directory -j 2 test-core test-flower

test-core: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal --ignore-glob '$(FLOWER_TESTS)'

test-flower: .venv-flower/installed
	OMP_NUM_THREADS=1 $(FLOWER_PYTHON) -m pytest -q -p no:cacheprovider $(FLOWER_TESTS)

test-gpu:
	$(GPU_PYTHON) -m pytest -v tests/gpu

gpu-report:
	$(GPU_PYTHON) benchmarks/gpu_report.py

benchmark: .venv/installed
	$(BIN)/python benchmarks/run.py

# An existing .venv is kept if it has the right Python, so that it may hold another build of torch.
.venv/installed: pyproject.toml constraints.txt .python-version
	@$(BIN)/python --version 2>/dev/null | grep -q '^Python $(PYTHON_VERSION)\.' || \
		{ python=$$(scripts/find-python $(PYTHON_VERSION)) && "$$python" -m venv --clear .venv; }
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@

# Flower caps typer, rich and protobuf. This environment holds Flower and those versions, and takes the rest from .venv.
.venv-flower/installed: .venv/installed constraints-flower.txt
	$(BIN)/python -m venv --clear .venv-flower
	echo "import site; site.addsitedir('$$($(BIN)/python $(PRINT_SITE_PACKAGES))')" \
		> "$$($(FLOWER_PYTHON) $(PRINT_SITE_PACKAGES))/main.pth"
	$(FLOWER_PYTHON) -m pip install -q -c constraints-flower.txt flwr
	touch $@
