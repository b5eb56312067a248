site_name: jaxops
theme: readthedocs
nav:
  - index.md
  - tutorial.md
  - trainer.md
  - optimizers.md
  - lookups.md
  - recommenders.md
  - recipes.md
  - accumulation.md
  - gpu.md
  - large-tables.md
  - scaling.md
  - own-step.md
  - vocabulary.md
  - checkpoints.md
  - serving.md
  - tensorflow.md
  - errors.md
  - performance.md
  - api.md
  - architecture.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            heading_level: 3
            filters: ["!^_", "!^tree_"]
            members_order: source
            docstring_options:
              returns_named_value: false
              returns_multiple_items: false
