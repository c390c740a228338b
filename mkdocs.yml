site_name: Headrace
site_description: From raw interaction logs to a recommender in production
strict: true
use_directory_urls: false
exclude_docs: /site/*.py
validation:
  anchors: warn
  unrecognized_links: warn

theme:
  name: readthedocs
  highlightjs: false  # It would come from another host.
  navigation_depth: 2
extra_css: [site/extra.css]

hooks: [docs/site/api.py, docs/site/commands.py, docs/site/repository.py]
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warnings: false}
            docstring_section_style: list
            extensions: [docs/site/api.py]
            inherited_members: true
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start: [index.md, install.md, quickstart.md, choosing-a-model.md, upgrading.md]
  - Tutorials: [retrieval.md, next-item.md, ranking.md, two-stage.md, Daily updates: daily-updates.md]
  - How to: [your-own-data.md, business-rules.md, gpus.md, migration.md]
  - Data and features: [data.md, parquet.md, text.md, lakehouse.md, object-stores.md, ops.md, temporal.md, loader.md]
  - Models: [ranking-features.md, next-item-model.md, baselines.md, training.md, evaluation.md]
  - Production: [inference.md, serving.md, export.md]
  - Scale and speed: [scaling.md, dask.md, sharding.md, torchrec.md, performance.md]
  - Reference: [cli.md, api.md, api-ops.md, api-models.md, api-compat.md, examples.md, formats.md]
  - Development: [architecture.md, contributing.md]
