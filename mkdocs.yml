site_name: sdeprob
site_description: The probability law of an SDE's discounted return, with an honest error estimate
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_", "!^(sign|tail|takes|form|quantiles|flow|estimator|path_estimator)$", "^__call__$", "^__getitem__$"]
            force_inspection: true  # Equinox and the dataclasses make signatures when they are imported
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - tutorial.md
  - Worked examples:
      - worked/reinforcement-learning.md
      - worked/option.md
      - worked/insurer.md
      - worked/reservoir.md
      - worked/cart-pole.md
      - worked/volatility.md
      - worked/decisions.md
      - worked/epidemic.md
  - Guides:
      - models.md
      - time.md
      - results.md
      - accuracy.md
      - pricing.md
      - tails.md
      - inference.md
      - numpyro.md
      - control.md
      - agents.md
      - own-solver.md
  - Reference:
      - solvers.md
      - features.md
      - api.md
      - performance.md
      - methods.md
      - architecture.md
