# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
SOURCES := pyproject.toml meson.build meson.options tools/find_mkl.py \
	$(shell find src -type f -not -name '*.so' -not -name '*.pyc')
# Installed for their files alone, so without what they depend on.
DATA := examples/requirements-data.txt

.PHONY: demo test lint clean

demo: .venv/ready
	.venv/bin/python examples/demo.py

test: .venv-test/ready
	.venv-test/bin/python -m pytest -n 2 --dist worksteal -q

lint: .venv-test/ready
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/cython-lint $$(git ls-files '*.pyx' '*.pxd')
	.venv-test/bin/mypy

clean:
	rm -rf .venv .venv-* build dist

.venv/ready: $(SOURCES) $(DATA)
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q .
	.venv/bin/python -m pip install -q --no-deps -r $(DATA)
	touch $@

# The test build treats warnings as errors, and has the 64-byte kernels in a form that runs without AVX-512.
.venv-test/ready: $(SOURCES) $(DATA)
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/python -m pip install -q 'pip>=23.1'
	.venv-test/bin/python -m pip install -q '.[test,lint]' \
		-Csetup-args=-Demulate_avx512=true -Csetup-args=-Dcpp_args=-Werror
	.venv-test/bin/python -m pip install -q --no-deps -r $(DATA)
	touch $@
