site_name: bayesian_layers
not_in_nav: reference/*.md
theme: readthedocs
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - Guides:
      - tables.md
      - forecasts.md
      - photos.md
      - bert.md
      - segmentation.md
      - trained.md
      - guarantees.md
      - serving.md
      - monitoring.md
      - devices.md
      - distributed.md
      - device-check.md
      - migrating.md
  - Concepts and methods:
      - concepts.md
      - methods.md
      - model.md
      - layers.md
      - outputs.md
      - variational.md
      - gaussian-processes.md
      - sampling.md
      - convert.md
      - calibration.md
      - evaluation.md
      - metrics.md
      - shift.md
      - decisions.md
  - Reference: [command.md, data.md, reference.md, architecture.md]
  - Results: [choosing.md, results.md, benchmarks.md, speed.md]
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
