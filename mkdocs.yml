site_name: instrlens
site_dir: build/site
use_directory_urls: false
docs_dir: build/pages  # docs/stage.py fills it.
theme:
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: [save, save_html, summary, to_frame, plot, apply, fit, transferable, in_turn]
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: false
            show_source: false
nav:
  - Start: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - prompts.md
      - models.md
      - hybrids.md
      - explore.md
      - onset.md
      - after_onset.md
      - rules.md
      - data.md
      - circuits.md
      - mechanism.md
      - studies.md
      - audit.md
      - fix.md
      - steering.md
      - head_boost.md
      - attach.md
      - serving.md
      - comparing.md
      - publishing.md
  - Explanation:
      - glossary.md
      - alternatives.md
      - theory.md
  - Findings:
      - replication.md
      - findings_mechanism.md
      - findings_steering.md
  - Reference:
      - api.md
      - tasks.md
      - judges.md
      - families.md
      - performance.md
      - formats.md
      - development.md
      - architecture.md
      - new_analysis.md
      - CHANGELOG.md
