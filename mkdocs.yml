site_name: jaxsl
site_description: Classical supervised learning as pure, compiled, differentiable JAX functions

theme:
  name: material
  font: false
  palette:
    primary: blue grey
  features: [navigation.tabs, navigation.footer, content.code.copy]
extra_css: [style.css]

hooks: [tools/formulas.py]
markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/signatures.py]
            heading_level: 3
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false

nav:
  - Start:
      - index.md
      - Tutorials:
          - start/first-model.md
          - start/sweeps-and-gradients.md
          - start/course.md
          - start/tariff.md
      - start/fitting.md
      - start/data-frames.md
      - start/saving.md
      - start/scikit-learn.md
      - start/translating.md
  - Models:
      - models/regression.md
      - models/families.md
      - models/formulas.md
      - models/smooths.md
      - models/lasso.md
      - models/penalties.md
      - models/margins.md
      - models/kernels.md
      - models/multiclass.md
      - models/discriminants.md
      - models/neighbours.md
      - models/local-regression.md
  - Analysis:
      - analysis/inference.md
      - analysis/tests.md
      - analysis/selection.md
      - analysis/results.md
  - JAX:
      - jax/transforms.md
      - jax/programs.md
      - jax/solvers.md
      - jax/precision.md
  - Scale:
      - scale/sparse.md
      - scale/streaming.md
      - scale/devices.md
      - scale/limits.md
      - scale/benchmarks.md
  - Internals:
      - internals/solvers.md
      - internals/methods.md
      - internals/analysis.md
      - internals/large-data.md
      - internals/compiling.md
      - internals/file-format.md
      - internals/contributing.md
  - Reference:
      - reference/jaxsl.md
      - reference/losses.md
      - reference/penalties.md
      - reference/features.md
      - reference/distances.md
      - reference/solvers.md
      - reference/metrics.md
      - reference/selection.md
      - reference/inference.md
      - reference/scale.md
      - reference/plot.md
      - reference/sklearn.md
