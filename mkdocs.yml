site_name: Rollcast
site_dir: build/site
use_directory_urls: false  # so that it also opens from disk
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
exclude_docs: hooks.py
not_in_nav: examples/
hooks: [docs/hooks.py]

theme:
  name: material
  font: false  # it would be fetched from another site
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: false
            filters: ["!^_", "^__call__$"]

nav:
  - Home: index.md
  - installation.md
  - tutorial.md
  - Guides:
      - guides/environment.md
      - guides/policy.md
      - guides/videos.md
      - guides/training.md
      - guides/remote.md
      - guides/robots.md
      - guides/comparing.md
      - guides/failures.md
      - guides/debugging.md
      - guides/clusters.md
      - guides/migrating.md
  - Reference:
      - Overview and words: reference/index.md
      - reference/tried.md
      - reference/commands.md
      - reference/options.md
      - reference/plugins.md
      - reference/python.md
      - reference/page.md
      - reference/run-folder.md
      - reference/exports.md
      - reference/environments.md
      - reference/randomness.md
      - reference/in-order.md
      - reference/jax.md
      - reference/agents.md
      - reference/robots.md
      - reference/policies.md
      - reference/remote.md
      - reference/evaluation.md
      - reference/suites.md
      - reference/audit.md
      - reference/videos.md
      - reference/comparing.md
      - reference/stopping.md
      - reference/seeds-and-tasks.md
      - reference/failures.md
      - reference/intervals.md
      - reference/learners.md
      - reference/vector.md
      - reference/training.md
      - reference/cluster.md
      - reference/guarantees.md
      - reference/resuming.md
      - reference/trust.md
      - reference/debugging.md
  - About:
      - performance.md
      - architecture.md
      - CHANGELOG.md
