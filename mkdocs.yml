site_name: ThirdEye
site_dir: build/site
use_directory_urls: false  # the site also opens from disk
exclude_docs: "*.py"

theme:
  name: mkdocs
  color_mode: auto
  navigation_depth: 3
  highlightjs: false  # it loads from a CDN, and the site makes no third-party request

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Prediction:
      - prediction.md
      - sparse-depth.md
      - deployment.md
      - model-card.md
  - Your camera:
      - finetuning.md
      - recordings.md
      - bags.md
      - calibration.md
      - labels.md
      - video-labels.md
  - Data:
      - datasets.md
      - scenes.md
  - Specialists:
      - specialists.md
      - priors.md
      - paper-specialists.md
  - Cache:
      - cache.md
      - cache-format.md
  - Training:
      - training.md
      - paper.md
      - own-code.md
      - gpu.md
      - clusters.md
  - Evaluation:
      - evaluation.md
      - studies.md
      - probes.md
      - binocular.md
      - results.md
      - speed.md
  - Reference:
      - cli.md
      - api.md
      - contributing.md
