site_name: bayesian_layers
not_in_nav: reference/*.md
theme: readthedocs
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - Guides:
      - tables.md
      - photos.md
      - text.md
      - segmentation.md
      - trained.md
      - calibration.md
      - serving.md
      - monitoring.md
      - distributed.md
      - migrating.md
  - Models and methods:
      - methods.md
      - model.md
      - layers.md
      - gaussian-processes.md
      - sampling.md
      - evaluation.md
      - decisions.md
  - Reference: [command.md, reference.md, architecture.md]
  - Results: [results.md, speed.md]
exclude_docs: "*.py"
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            show_root_full_path: false
            show_labels: false
            group_by_category: false
            separate_signature: true
            line_length: 100
            # Classes also describe arguments that they pass on as `**kwargs`, which the parser would warn about.
            docstring_options: {warn_unknown_params: false, warnings: false}
