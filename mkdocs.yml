# `make docs` builds the site into site/. Nothing is fetched when it is built or read.
site_name: isoflop
site_description: For this much compute, which pretraining objective gives the best model?
strict: true
use_directory_urls: false  # So that it opens from a folder.
hooks: [scripts/manual/hooks.py]  # They import from here: run it as `python -m mkdocs`.
extra_css: [site.css]
extra:
  generator: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: black}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: black}

markdown_extensions:
  - attr_list
  - toc: {permalink: true}
  - pymdownx.highlight:
      extend_pygments_lang: [{name: gin, lang: python}]
  - pymdownx.superfences

nav:
  - Start:
      - Home: index.md
      - Tutorial: tutorial.md
      - The quickstart: quickstart.md
      - From T5X or Transformers: t5x.md
      - Glossary: glossary.md
  - How-to:
      - Compare:
          - Run a study: studies.md
          - Read the results: results.md
          - Forecast: scaling.md
          - Work from Python: python.md
      - Extend:
          - Write an objective: new_objective.md
          - Bring a corpus: data.md
          - Bring a task: tasks.md
          - Clean a crawl: cleaning.md
          - Bring a network or a kind of task: extending.md
      - Train:
          - Train one model: training.md
          - Fine-tune and probe: finetuning.md
          - Continue or distil: continued.md
          - Transfer learning rates: mup.md
          - Import and export: checkpoints.md
      - Measure:
          - Score without fine-tuning: scoring.md
          - Generate and predict: inference.md
          - Error correction: correction.md
          - STAR: star.md
      - Scale up:
          - Launch: launching.md
          - Devices, hosts and buckets: scale.md
  - Explanation:
      - How it works:
          - Counting FLOPs: flops.md
          - Attention: attention.md
          - The code: architecture.md
      - Measurements:
          - Six objectives compared: flagship.md
          - Performance: performance.md
  - Reference:
      - Objectives: objectives.md
      - Models, recipes and studies: papers.md
      - Python API: api.md
      - Commands: commands.md
      - Configuration: configuration.md
      - Macros and bindings: macros.md
      - Stored formats: formats.md
