# The manual's site. `make docs` copies the pages, and the files that they link to, into docs_dir.
site_name: mklpack
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false  # so that it opens without a server

# Any warning fails the build, and every kind of broken link is one.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - README.md
  - docs/install.md
  - Tasks:
      - docs/pytorch.md
      - docs/onnx.md
      - docs/mamba.md
      - docs/precision.md
      - docs/shipping.md
  - Without a framework:
      - docs/layers.md
      - docs/migrating.md
      - docs/cython.md
  - Topics:
      - docs/examples.md
      - docs/backends.md
      - docs/safety.md
      - docs/file-format.md
      - docs/performance.md
      - docs/benchmark.md
      - benchmarks/README.md
  - Reference:
      - docs/reference/index.md
      - docs/reference/torch.md
      - docs/reference/ssm.md
      - docs/reference/onnx.md
      - docs/reference/report.md
      - docs/reference/numpy.md
      - docs/reference/convert.md
      - docs/reference/cython.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md

theme:
  name: material
  font: false  # they would be fetched from Google
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      custom_templates: docs/templates
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # never import, so that nothing need be compiled
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
