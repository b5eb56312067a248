site_name: jaxops
theme: readthedocs
nav:
  - index.md
  - exact.md
  - sparse-training.md
  - lookups.md
  - recommenders.md
  - vocabulary.md
  - recipes.md
  - accumulation.md
  - tensorflow.md
  - scaling.md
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
