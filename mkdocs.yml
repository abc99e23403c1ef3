# The manual: `make manual` builds it into site/. docs/reference/code-map.md says how to add a page.
site_name: metalocus
site_description: Does a language model know, before it speaks, that it does not know, and where and why?
use_directory_urls: false  # so that site/index.html opens from the disk
exclude_docs: "*.py*"

nav:
  - Home: index.md
  - Start here:
      - Tutorial: tutorial.md
      - transformer-lens.md
  - Guides:
      - guides/study.md
      - guides/loading.md
      - guides/tasks.md
      - guides/mechanisms.md
      - guides/edges.md
      - guides/features.md
      - guides/finding-features.md
      - guides/editing.md
      - guides/figures.md
      - guides/abstention.md
      - guides/serving.md
      - guides/guarding.md
  - Concepts:
      - concepts/prompts.md
      - concepts/grading.md
      - concepts/methods.md
      - concepts/glossary.md
  - results.md
  - Reference:
      - reference/interface.md
      - reference/api.md
      - reference/question-files.md
      - reference/models.md
      - reference/performance.md
      - reference/cache-format.md
      - reference/code-map.md

# Under --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the default fonts come from a CDN
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: white}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: black}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            extensions: [docs/griffe_extension.py]
            heading_level: 2
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true
