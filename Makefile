# Each target builds the environments that it needs under .venvs/. PYTHON must be 3.11 or later.
PYTHON ?= python3
DEV := .venvs/dev/bin
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
# vLLM's sleep fails if another process takes GPU memory meanwhile, so a GPU gets no second worker.
PYTEST := OMP_NUM_THREADS=1 $(DEV)/pytest -n $(if $(HAS_GPU),0,2) --dist loadgroup
# Most of these packages' files are never imported, so each is compiled on first use.
INSTALL := pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-older lint clean

demo: .venvs/vllm/ready
	.venvs/vllm/bin/python -m engine_harness.demo

test: .venvs/dev/ready .venvs/nvrtc12/ready .venvs/vllm/ready .venvs/sglang/ready
	$(PYTEST)

# Everything but the engines.
test-quick: .venvs/dev/ready .venvs/nvrtc12/ready
	$(PYTEST) --ignore tests/engines

# The older engines of docs/support.md. Too slow for CI.
test-older: .venvs/dev/ready .venvs/vllm-0.26.0/ready .venvs/sglang-0.5.17/ready
	TEST_VLLM=0.26.0 TEST_SGLANG=0.5.17 $(PYTEST) \
		$(patsubst %,tests/engines/test_%.py,packed_linear deterministic_linear aux_gemv older_engines)

lint: .venvs/dev/ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy

clean:
	rm -rf .venvs build dist

.venvs/dev/ready: harness/requirements/dev.txt harness/requirements/dev-no-deps.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(DEV)/$(INSTALL) -r $< -e .
	$(DEV)/$(INSTALL) --no-deps -r $(word 2,$^)
	@# FlashInfer ships a b12x/__init__.py of its own, so the real package must land last.
	$(DEV)/$(INSTALL) --no-deps --force-reinstall $$(grep '^b12x==' $(word 2,$^))
	touch $@

# Only CUDA 12 compiles for Volta.
.venvs/nvrtc12/ready: harness/requirements/nvrtc12.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(INSTALL) -r $<
	touch $@

# The engines' pins conflict, so each has its own environment.
.venvs/%/ready: harness/requirements/%-cpu.txt pyproject.toml harness/pyproject.toml
	$(PYTHON) -m venv $(@D)
ifeq ($(HAS_GPU),yes)
	$(@D)/bin/$(INSTALL) $$(grep '^$(firstword $(subst -, ,$*))==' $<)
else
	$(@D)/bin/$(INSTALL) $$(grep '^torch==' harness/requirements/dev.txt)
	$(@D)/bin/$(INSTALL) --no-deps -r $<
	@# torchvision only has to import, and beside a CPU build of torch its nms ops are missing.
	find $(@D) -path '*/torchvision/_meta_registrations.py' -exec \
		sed -i -E '/register_fake\("torchvision::q?nms"\)/d' {} +
endif
	$(@D)/bin/$(INSTALL) --no-deps -e . -e harness
	touch $@
