# The manual as a site. `make docs` builds it into build/site.
site_name: gradwire
site_description: Send a PyTorch tensor to another process with its backward graph

# The Makefile links the README, docs/ and examples/ into this folder. The site then has the
# repository's layout, so the same relative links work in both.
docs_dir: build/manual
site_dir: build/site
exclude_docs: __pycache__/
use_directory_urls: false

# Any warning fails the build.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Otherwise each page would load its fonts from Google.
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
            # Arguments that belong together share an entry, such as "key, limits".
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}

nav:
  - Overview: README.md
  - Three ways to send a tensor: docs/guide.md
  - How to:
      - Keep a grad_fn through pickle: docs/how-to/pickle-lost-my-grad-fn.md
      - Train on a client and a server: docs/how-to/client-and-server.md
      - Split learning with many clients: docs/how-to/many-clients.md
      - Spread over edge, fog and cloud: docs/how-to/edge-fog-cloud.md
      - Offload a Hugging Face model: docs/how-to/hugging-face.md
      - Find where two runs differ: docs/how-to/where-do-runs-differ.md
      - Keep the step that gave NaN: docs/how-to/keep-the-nan-step.md
      - Store activations: docs/how-to/store-activations.md
      - Resume with gradients: docs/how-to/resume.md
      - Find the module of a grad_fn: docs/how-to/grad-fn-to-module.md
  - Sending and saving:
      - Graphs and records: docs/graphs.md
      - Objects: docs/objects.md
      - Files: docs/files.md
      - Checkpoints: docs/checkpoints.md
      - Codecs: docs/codecs.md
      - Operators: docs/operators.md
  - Several processes:
      - serve and Remote: docs/remote.md
      - Offloading: docs/offload.md
      - spawn: docs/spawn.md
      - Links: docs/links.md
      - Connections: docs/connections.md
      - Stages: docs/stages.md
      - Choosing a cut: docs/plan.md
  - Debugging:
      - Describing a network: docs/describe.md
      - diff and replay: docs/diff.md
  - Reference:
      - API: docs/api.md
      - Command line: docs/cli.md
      - Security: docs/security.md
      - CUDA: docs/cuda.md
      - Benchmarks: docs/benchmarks.md
      - Changelog: CHANGELOG.md
  - Internals:
      - Architecture: docs/architecture.md
      - Message format: docs/format.md
      - Link protocol: docs/link-protocol.md
      - Contributing: CONTRIBUTING.md
