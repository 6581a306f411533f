# Each target sets up the environment that it needs, under .venv.
PYTHON ?= python3
VLLM_VERSIONS := 0.35 0.36
UV := .venv/uv/bin/uv
ENV := .venv/main
OLDEST := .venv/torch-2.11
PYTEST := -m pytest -n 2 --dist loadfile $(PYTEST_ARGS)

export OMP_NUM_THREADS ?= 1
export UV_SYSTEM_CERTS := true
# uv installs no bytecode, and the tests start many interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-vllm test-full lint sanitize clean
.SECONDARY:

demo: $(ENV)/.installed
	$(ENV)/bin/mx-fusion demo

test: $(ENV)/.installed
	$(ENV)/bin/python $(PYTEST) --ignore tests/vllm_plugin

test-vllm: $(VLLM_VERSIONS:%=.venv/vllm-%/.installed)
	$(MAKE) --jobs 2 --output-sync --keep-going $(VLLM_VERSIONS:%=test-vllm-%)

# X may be any release: make test-vllm-0.37, or test-vllm-0.36.0.
test-vllm-%: .venv/vllm-%/.installed
	.venv/vllm-$*/bin/python -m pytest $(PYTEST_ARGS) tests/vllm_plugin tests/test_vendor_backends.py \
		tests/moe/test_benchmark.py::test_flashinfer_gets_the_checkpoints_values

# Whole matrices, on the newest torch and on the oldest that we support.
test-full: $(OLDEST)/.installed
	$(MAKE) test test-vllm PYTEST_ARGS=--full
	$(OLDEST)/bin/python $(PYTEST) --full --ignore tests/vllm_plugin

lint: $(ENV)/.installed
	$(ENV)/bin/ruff check .
	$(ENV)/bin/ruff format --check .
	$(ENV)/bin/lint-imports --no-cache --no-logo
	$(ENV)/bin/mypy

# Needs a Hopper GPU. TOOL may also be racecheck. API errors are off, since cuda-python probes the driver by failing.
TOOL ?= memcheck
sanitize: $(ENV)/.installed
	$(ENV)/bin/python -m pytest --collect-only -q tests/gpu -k 'small and not 8960' >$(ENV)/sanitized || { cat $(ENV)/sanitized; exit 1; }
	grep '^tests/.*::' $(ENV)/sanitized | PYTORCH_NO_CUDA_MEMORY_CACHING=1 xargs --delimiter '\n' --max-args 30 \
		compute-sanitizer --tool $(TOOL) --error-exitcode 1 --report-api-errors no \
		--kernel-name kns=mx_ --kernel-name kns=Gemm $(ENV)/bin/python -m pytest

clean:
	rm -rf .venv build *.egg-info

$(UV):
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet uv

$(ENV)/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(ENV)
	$(UV) pip install --quiet --python $(ENV) --editable '.[test]'
	touch $@

# The interpreter of Triton 3.6, which comes with torch 2.11, fails on NumPy 2.4.
.venv/torch-%/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D) --editable '.[test]' 'torch==$*.*' 'numpy<2.4'
	touch $@

.venv/vllm-%/.installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D) --editable '.[test]' 'vllm==$*.*'
	touch $@
