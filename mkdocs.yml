site_name: cvljax
site_description: Sparse marginalization and counterfactual learning in JAX
site_dir: dist/site
use_directory_urls: false

theme:
  font: false
  features: [navigation.sections, content.code.copy]

nav:
  - Getting started: index.md
  - What to choose: choosing.md
  - Sparse marginalization:
      - sparse.md
      - estimators.md
      - structures.md
      - sparsemap.md
      - factors.md
      - trees.md
      - attention.md
      - experts.md
      - encoders.md
  - counterfactual.md
  - audit.md
  - Your own work:
      - testing.md
      - data.md
      - training.md
      - devices.md
      - gpu-check.md
      - export.md
      - moving.md
  - Tasks:
      - vqa.md
      - counterfactual-tasks.md
      - latent-tasks.md
      - tree-tasks.md
  - Results:
      - results.md
      - latent-results.md
      - tree-results.md
      - vqa-results.md
      - counterfactual-results.md
      - papers.md
      - limits.md
  - API:
      - api/core.md
      - api/counterfactual.md
      - api/nn.md
      - api/training.md
      - api/tools.md
  - architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - l2m4m:LaTeX2MathMLExtension
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            merge_init_into_class: true
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
