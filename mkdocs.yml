# Build it with `scripts/tox -e lint`, which leaves the site in site/.
site_name: backendmap
strict: true
hooks: [scripts/mkdocs_hooks.py]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_style: google
            filters: public
            merge_init_into_class: true
            show_root_full_path: false
            show_source: false
nav:
  - index.md
  - Guide:
      - concepts.md
      - moving.md
      - names.md
      - model.md
      - training.md
      - pretrained.md
      - trainers.md
      - trl.md
      - lightning.md
      - optimizers.md
      - precision.md
      - checkpoints.md
      - object-stores.md
      - transfer.md
      - adapters.md
      - parallel.md
      - sequence.md
      - experts.md
      - context.md
      - pipeline.md
      - sharded-models.md
      - scaling.md
      - planner.md
      - plans.md
      - layouts.md
      - sharding.md
      - registry.md
      - cli.md
  - Backends:
      - bmtrain.md
      - frameworks.md
      - backends.md
  - Reference:
      - api.md
      - reference/backendmap.md
      - reference/layout.md
      - reference/registry.md
      - reference/parallel.md
      - reference/checkpoint.md
      - reference/adapters.md
      - reference/integrations.md
      - reference/plugin.md
      - reference/testing.md
      - checkpoint-format.md
  - Project:
      - architecture.md
      - testing.md
      - gpu.md
      - performance.md
