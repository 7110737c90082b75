site_name: bayesian_layers
not_in_nav: reference/*.md
theme: readthedocs
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - choosing.md
  - concepts.md
  - Guides: [tables.md, outputs.md, photos.md, segmentation.md, guarantees.md]
  - The command: [command.md, data.md]
  - Building: [layers.md, model.md, convert.md, bert.md, distributed.md, device-check.md]
  - Methods: [variational.md, gaussian-processes.md, sampling.md]
  - Judging: [metrics.md, evaluation.md, calibration.md, shift.md]
  - Using: [decisions.md, serving.md, devices.md]
  - Measurements: [results.md, speed.md]
  - migrating.md
  - architecture.md
  - reference.md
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
