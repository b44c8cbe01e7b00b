site_name: gpml_ovc
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, src]

nav:
  - Home: index.md
  - Move a model over:
      - From GPyTorch: gpytorch.md
      - From BoTorch: botorch.md
  - streaming.md
  - decisions.md
  - likelihoods.md
  - few_shot.md
  - gpu.md
  - troubleshooting.md
  - maths.md
  - benchmarks.md
  - api.md
  - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            filters:
              - "!^_"
              # Called by PyTorch, BoTorch or other parts of the package, rather than by users
              - "!^(custom_fit|datapoints|inner_sampler|model|train)$"
              - "!^(as_support|cluster|distances|distances_to|gather|interpolate|outputs|padded|set_pivots|take|value)$"
