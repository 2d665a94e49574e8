site_name: linfer
site_description: Regression and statistical inference with R's numbers and statsmodels' names
strict: true
use_directory_urls: false
exclude_docs: "*.py"
theme:
  name: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warnings: false}
            force_inspection: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
nav:
  - Quick start: index.md
  - Models:
      - guide.md
      - smooths.md
      - mixed.md
      - panels.md
      - distributions.md
      - penalties.md
      - quantiles.md
      - robust.md
      - nonlinear.md
      - classes.md
      - gradients.md
      - features.md
  - Working with a fit:
      - data.md
      - inference.md
      - dask.md
      - saving.md
      - sklearn.md
  - Coming from elsewhere:
      - from-statsmodels.md
      - from-r.md
  - reference.md
  - measurements.md
  - architecture.md
