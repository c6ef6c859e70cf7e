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
nav:
  - index.md
  - tutorial.md
  - choosing.md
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
      - solvers.md
      - own-solver.md
  - Reference:
      - api.md
      - features.md
      - performance.md
      - numerics.md
      - file-format.md
      - methods.md
      - architecture.md
