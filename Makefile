# Each target builds the environments that it needs under .venvs/. PYTHON must be 3.11 or later.
PYTHON ?= python3
DEV := .venvs/dev/bin
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
# vLLM's sleep fails if another process takes GPU memory meanwhile, so a GPU gets no second worker.
PYTEST := OMP_NUM_THREADS=1 $(DEV)/pytest -n $(if $(HAS_GPU),0,2) --dist loadgroup
# Most of these packages' files are never imported, so each is compiled on first use.
PIP_INSTALL := pip install -q --no-compile
# Several times faster than pip. It reads none of pip's settings: name a mirror in UV_DEFAULT_INDEX.
UV_INSTALL = .venvs/base/bin/uv pip install -q --system-certs --python $(@D)/bin/python
ENVIRONMENTS := $(patsubst %,.venvs/%/ready,vllm sglang trl verl dev nvrtc12)
unexport PYTHONDONTWRITEBYTECODE
.DELETE_ON_ERROR:

# For test-install: where its environments go, and any dependencies that the package index lacks.
INSTALL_DIR ?= .venvs/install
INSTALL_WITHOUT ?=
INSTALL_TESTS := test-install-vllm test-install-sglang
INSTALL_UV := UV_SYSTEM_CERTS=1 $(INSTALL_DIR)/uv/bin/uv

.PHONY: demo test test-full test-quick test-older test-install $(INSTALL_TESTS) lint environments clean

demo: .venvs/vllm/ready
	.venvs/vllm/bin/python -m engine_harness.demo

test: environments
	$(PYTEST) -m 'not full'

# Every test. Those of `test` start each engine in new interpreters, as users do. The slow ones
# still fork it, or their imports alone would take over an hour.
test-full: environments
	$(PYTEST) -m 'not full' --fresh-starts
	$(PYTEST) -m full

# `test` without the engines.
test-quick: .venvs/dev/ready .venvs/nvrtc12/ready
	$(PYTEST) -m 'not full' --ignore tests/engines

# The older engines of docs/support.md. Too slow for CI.
test-older: .venvs/dev/ready .venvs/vllm-0.26.0/ready .venvs/sglang-0.5.17/ready
	TEST_VLLM=0.26.0 TEST_SGLANG=0.5.17 $(PYTEST) \
		$(patsubst %,tests/engines/test_%.py,packed_linear deterministic_linear aux_gemv older_engines)

# What users install: each engine whole, on its own pins, and then our wheel. About 15 GB, so not in CI.
test-install: $(INSTALL_TESTS)

$(INSTALL_TESTS): export VIRTUAL_ENV = $(abspath $(INSTALL_DIR)/$*)
$(INSTALL_TESTS): export PYTHONPATH =
$(INSTALL_TESTS): PYTEST = OMP_NUM_THREADS=1 $$VIRTUAL_ENV/bin/pytest -o pythonpath=tests -m 'not full'
$(INSTALL_TESTS): test-install-%: $(INSTALL_DIR)/%/pins.txt
	$(INSTALL_UV) build -q --clear -o $$VIRTUAL_ENV/dist
	$(INSTALL_UV) pip install --reinstall-package kernel-routes $$VIRTUAL_ENV/dist/*.whl
	$(INSTALL_UV) pip install -q -c $< -e harness $$(grep '^pytest==' harness/requirements/dev.txt)
	@# This prints each of the engine's packages that has changed or gone, and fails if there is one.
	$(INSTALL_UV) pip freeze -q > $$VIRTUAL_ENV/now.txt
	! grep -vxFf $$VIRTUAL_ENV/now.txt $<
	@echo "No pin moved: all $$(wc -l < $<) packages are as they were, with $$(grep '^torch==' $<)."
	@# These serve with routes on, and check their call counts.
	$(PYTEST) --fresh-starts -k $* \
		$(patsubst %,tests/engines/test_%.py,all_routes packed_linear packed_experts)
	@# The code under these uses private names of torch's.
	$(PYTEST) tests/weights tests/ops/test_prepared_launches.py

lint: .venvs/dev/ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy

environments: $(ENVIRONMENTS)

clean:
	rm -rf .venvs build dist

# torch is installed once, by pip, which finds a local CPU build if it is set up to.
.venvs/base/ready: harness/requirements/base.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP_INSTALL) -r $<
	@# The bytecode of these imports is then shared too.
	$(@D)/bin/python -W ignore -c 'import torch._dynamo'
	touch $@

# A new environment that starts with hard links to the base's packages.
define from_base
rm -rf $(@D)
$(PYTHON) -m venv --without-pip $(@D)
cp -aln .venvs/base/lib $(@D)
endef

.venvs/dev/ready: harness/requirements/dev.txt harness/requirements/dev-no-deps.txt pyproject.toml \
		.venvs/base/ready
	$(from_base)
	$(UV_INSTALL) -r $< -e .
	$(UV_INSTALL) --no-deps -r $(word 2,$^)
	touch $@

# Only CUDA 12 compiles for Volta.
.venvs/nvrtc12/ready: harness/requirements/nvrtc12.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP_INSTALL) -r $<
	touch $@

# The engines' pins conflict, so each has its own environment.
ifeq ($(HAS_GPU),yes)
.venvs/%/ready: harness/requirements/%-cpu.txt pyproject.toml harness/pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP_INSTALL) $$(grep '^$(firstword $(subst -, ,$*))==' $<)
	$(@D)/bin/$(PIP_INSTALL) --no-deps -e . -e harness
	touch $@
else
.venvs/%/ready: harness/requirements/%-cpu.txt pyproject.toml harness/pyproject.toml .venvs/base/ready
	$(from_base)
	$(UV_INSTALL) --no-deps -r $< -e . -e harness
	@# torchvision only has to import, and beside a CPU build of torch its nms ops are missing.
	find $(@D) -path '*/torchvision/_meta_registrations.py' -exec \
		sed -i -E '/register_fake\("torchvision::q?nms"\)/d' {} +
	touch $@
endif

# An RL framework's environment starts with hard links to vLLM's packages.
.venvs/trl/ready .venvs/verl/ready: .venvs/%/ready: harness/requirements/%.txt .venvs/vllm/ready \
		.venvs/base/ready
	rm -rf $(@D)
	$(PYTHON) -m venv --without-pip $(@D)
	cp -aln .venvs/vllm/lib $(@D)
	$(UV_INSTALL) --no-deps -r $<
	touch $@

$(INSTALL_DIR)/uv/ready: harness/requirements/base.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP_INSTALL) $$(grep '^uv==' $<)
	touch $@

# pins.txt lists what the engine installs by itself.
$(INSTALL_DIR)/vllm/pins.txt $(INSTALL_DIR)/sglang/pins.txt: $(INSTALL_DIR)/%/pins.txt: \
		$(INSTALL_DIR)/uv/ready harness/requirements/%-cpu.txt
	$(INSTALL_UV) venv -q --clear --python $(PYTHON) $(@D)
	printf '%s\n' $(INSTALL_WITHOUT) > $(@D)/without.txt
	$(INSTALL_UV) pip install -q --python $(@D) --excludes $(@D)/without.txt $$(grep '^$*==' $(word 2,$^))
	$(INSTALL_UV) pip freeze -q --python $(@D) > $@
