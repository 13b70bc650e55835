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
  - Start:
      - index.md
      - quickstart.md
      - concepts.md
      - support.md
  - How to:
      - how-to/trl.md
      - how-to/trainers.md
      - how-to/lora.md
      - how-to/own-model.md
      - how-to/layout.md
      - how-to/long-context.md
      - how-to/experts.md
      - how-to/nodes.md
      - how-to/resume.md
      - how-to/any-backend.md
      - how-to/backend.md
      - how-to/migrate.md
  - Reference:
      - Overview: reference/index.md
      - Parallelism:
          - reference/parallelize.md
          - reference/tensor-parallel.md
          - reference/sequence-parallel.md
          - reference/context-parallel.md
          - reference/expert-parallel.md
          - reference/pipeline-parallel.md
          - reference/plans.md
          - reference/planner.md
          - reference/sharded-models.md
      - Training:
          - reference/training.md
          - reference/optimizers.md
          - reference/precision.md
          - reference/trainers.md
          - reference/trl.md
          - reference/lightning.md
          - reference/adapters.md
          - reference/peft.md
      - Weights:
          - reference/pretrained.md
          - reference/checkpoints.md
          - reference/checkpoint-format.md
          - reference/object-stores.md
          - reference/transfer.md
      - Backends:
          - reference/mapping.md
          - reference/model.md
          - reference/bmtrain.md
          - reference/frameworks.md
          - reference/registry.md
          - reference/plugins.md
      - Single tensors:
          - reference/layouts.md
          - reference/sharded-tensors.md
      - reference/cli.md
  - API:
      - api.md
      - api/backendmap.md
      - api/parallel.md
      - api/checkpoint.md
      - api/adapters.md
      - api/integrations.md
      - api/layout.md
      - api/registry.md
      - api/plugin.md
      - api/testing.md
  - Measurements:
      - performance.md
      - benchmarks.md
      - accuracy.md
  - Internals:
      - architecture.md
      - internals/plan-inference.md
      - internals/collectives.md
      - internals/attention.md
      - internals/testing.md
      - internals/gpu.md
