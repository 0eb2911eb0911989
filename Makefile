# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
# pip is told not to compile whole packages, so the few modules that are used must be able to cache their bytecode.
unexport PYTHONDONTWRITEBYTECODE
SOURCES := pyproject.toml meson.build meson.options tools/find_mkl.py \
	$(shell find src -type f -not -name '*.so' -not -name '*.pyc')
# Installed for their files alone, so without what they depend on.
DATA := examples/requirements-data.txt
# The manual's pages, and the files that they link to.
PAGES = $(wildcard *.md docs/*.md docs/*.png docs/reference/*.md benchmarks/README.md LICENSE meson.options \
	examples/*.py examples/*.c examples/consumer/*.pyx examples/consumer/meson.build src/mklpack/cython_api.pxd)
# The test build treats warnings as errors, and has the 64-byte kernels in a form that runs without AVX-512.
TEST_BUILD := -Csetup-args=-Demulate_avx512=true -Csetup-args=-Dcpp_args=-Werror
# A wheel from `make test-wheel`, for `test`, `lint` and `installs` to use instead of compiling.
WHEEL ?=

.PHONY: demo test lint docs test-wheel wheel installs pythons windows windows-speed processors clang sanitize clean

demo: .venv/ready
	.venv/bin/python examples/demo.py

test: .venv-test/ready
	.venv-test/bin/python -m pytest -n 2 --dist worksteal -q $(TESTS)

lint: .venv-test/ready
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	PATH="$$PWD/.venv-test/bin:$$PATH" cython-lint $$(git ls-files '*.pyx' '*.pxd' '*.pxi')
	.venv-test/bin/mypy
	$(CXX) -std=c++17 -fsyntax-only -Wall -Wextra -Werror -Isrc/mklpack tools/processors/operators.cpp

# The manual and the reference, in build/site. A broken link or anchor fails the build.
docs: .venv-docs/ready
	rm -rf build/pages && mkdir -p build/pages
	cp --parents -t build/pages $(PAGES)
	PATH="$$PWD/.venv-docs/bin:$$PATH" mkdocs build

# $(call build-wheel,FOLDER,OPTIONS): an sdist of the last commit, and a wheel of that sdist. Only the second needs MKL.
define build-wheel
	rm -rf $(1)
	$(PYTHON) -m venv .venv-build
	.venv-build/bin/python -m pip install -q 'pip>=23.1' build cython meson-python ninja numpy
	PATH="$$PWD/.venv-build/bin:$$PATH" python -m build --sdist --no-isolation --skip-dependency-check --outdir $(1)
	.venv-build/bin/python -m pip wheel -q --no-deps --wheel-dir $(1) $(1)/*.tar.gz $(2)
endef

test-wheel:
	$(call build-wheel,build/test-wheel,$(TEST_BUILD))

# A manylinux wheel in dist/, tried where there is no compiler. MKL stays a dependency.
wheel:
	$(call build-wheel,build/wheel)
	rm -f dist/*.whl
	.venv-build/bin/python -m pip install -q auditwheel patchelf
	PATH="$$PWD/.venv-build/bin:$$PATH" auditwheel repair --strip --exclude 'libmkl_rt.so.*' --wheel-dir dist build/wheel/*.whl
	$(PYTHON) tools/check_installs.py --wheel dist/*.whl no_compiler

# The test suite, on a build by Clang.
clang: export CC = clang
clang: export CXX = clang++
clang:
	$(call build-wheel,build/clang,$(TEST_BUILD))
	env -u CC -u CXX $(MAKE) test WHEEL="$$(echo build/clang/*.whl)" # the consumers need the usual OpenMP
	rm .venv-test/ready # so that the next test is of the usual build

# The numeric tests on every kernel build, in emulators where need be. OPTIONS=--emulate-x86 emulates all.
processors: .venv-test/ready
	.venv-test/bin/python tools/processors $(OPTIONS)

# Every way to install the last commit, or those in MODES.
installs:
	$(PYTHON) tools/check_installs.py $(if $(WHEEL),--wheel $(WHEEL)) $(MODES)

# A wheel for each declared Python, in build/pythons/, and the test suite on the oldest and the newest. It needs
# micromamba. OPTIONS='--only 3.12' picks some.
pythons:
	$(PYTHON) -m venv .venv-build
	.venv-build/bin/python -m pip install -q packaging tomli uv
	.venv-build/bin/python tools/pythons.py $(OPTIONS) --tests='$(TESTS)'

# A win_amd64 wheel in dist/, and the test suite on it under Wine.
windows:
	$(PYTHON) tools/windows $(TESTS)

# That wheel's calls, timed beside the Linux build's.
windows-speed: .venv-test/ready
	.venv-test/bin/python tools/windows --speed

# Python itself is not instrumented, so the run-time library is preloaded, with libstdc++ for PyTorch's exceptions.
# Python frees little at exit, which would pass for leaks; benchmarks/stress.py looks for real ones.
sanitize: .venv-sanitize/ready
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 \
	.venv-sanitize/bin/python -m pytest -n 2 --dist worksteal -q --capture=sys $(TESTS)

clean:
	rm -rf .venv .venv-* build dist

.venv/ready: $(SOURCES) $(DATA)
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q '.[onnx]' huggingface_hub
	.venv/bin/python -m pip install -q --no-compile --no-deps -r $(DATA)
	touch $@

# pip would not replace an installed mklpack by a wheel of the same version.
.venv-test/ready: $(SOURCES) $(DATA) $(WHEEL)
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/python -m pip install -q 'pip>=23.1'
	.venv-test/bin/python -m pip uninstall -qq -y mklpack
	.venv-test/bin/python -m pip install -q --no-compile '$(or $(WHEEL),.)[test,lint]' $(TEST_BUILD)
	.venv-test/bin/python -m pip install -q --no-compile --no-deps -r $(DATA)
	touch $@

.venv-docs/ready: docs/requirements.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python -m pip install -q --no-compile -r $<
	touch $@

.venv-sanitize/ready: $(SOURCES) $(DATA)
	$(PYTHON) -m venv .venv-sanitize
	.venv-sanitize/bin/python -m pip install -q 'pip>=23.1'
	.venv-sanitize/bin/python -m pip install -q --no-compile '.[test]' -Csetup-args=-Demulate_avx512=true \
		-Csetup-args=-Db_sanitize=address,undefined -Csetup-args=-Db_lundef=false \
		-Csetup-args=-Doptimization=1 -Csetup-args=-Dcpp_args=-g1 -Csetup-args=-Dc_args=-g1
	.venv-sanitize/bin/python -m pip install -q --no-compile --no-deps -r $(DATA)
	touch $@
