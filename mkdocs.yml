site_name: widelimit
site_description: Exact NNGP and NTK kernels of infinitely wide neural networks, fast.
site_dir: build/site
use_directory_urls: false # so that the pages also open from the disk
hooks: [docs/site_pages.py]
exclude_docs: |
  /site_*.py
  __pycache__/
extra_css: [site.css]

theme:
  name: material
  font: false # the site asks no other host for anything
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - attr_list
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as in a repository's view of a page.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            # Layers become dataclasses at run time, and the public names load lazily, so reading the source is not enough.
            force_inspection: true
            extensions: [docs/site_docstrings.py]
            filters: ["!^_", "^__call__$", "!^[gs]et_params$"] # the last are scikit-learn's
            docstring_section_style: list
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - Tutorials:
      - tutorials/table.md
      - tutorials/photos.md
      - tutorials/network-to-training.md
      - tutorials/your-model.md
      - tutorials/sequences-and-graphs.md
      - tutorials/distillation.md
      - tutorials/tracing.md
      - tutorials/three-limits.md
  - Models from data:
      - data.md
      - automatic.md
      - models.md
      - audit.md
      - explorer.md
  - Networks and kernels:
      - kernels.md
      - activations.md
      - inputs.md
      - from-torch.md
      - finite-networks.md
      - attribution.md
      - analysis.md
      - examples.md
      - neural-tangents.md
  - At scale:
      - solvers.md
      - features.md
      - cluster.md
      - gpu.md
  - Reference:
      - reference.md
      - command-line.md
      - formats.md
  - The project:
      - benchmarks.md
      - published-results.md
      - architecture.md
      - contributing.md
