site_name: jitattn
site_description: A JIT compiler and cache for attention kernels
site_dir: build/site
use_directory_urls: false # so that the built pages open from a folder, with no server
theme:
  name: mkdocs
  color_mode: auto
  navigation_depth: 3
hooks:
  - tools/manual.py
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Quick start: index.md
  - Porting: porting.md
  - Serve:
      - The functions: api.md
      - Sparse attention: sparse.md
      - Plan and run: plan-run.md
      - transformers: transformers.md
      - vLLM and SGLang: servers.md
      - Backends: backends.md
  - Train: training.md
  - Guides:
      - The first call: first-call.md
      - Warm up: warmup.md
      - Air gap: air-gap.md
      - Write a variant: variants.md
  - Reference:
      - Python: python.md
      - Options: options.md
      - What runs where: families.md
      - Commands: commands.md
      - Settings: settings.md
      - File formats: formats.md
      - Supported versions: versions.md
  - Performance: performance.md
  - Design:
      - Architecture: architecture.md
      - Prefill: design/prefill.md
      - Decode: design/decode.md
      - Wide outputs: design/wide.md
      - MLA with few heads: design/narrow.md
      - fp8 MLA: design/swapped.md
      - Backward: design/backward.md
      - Ampere, Ada and consumer Blackwell: design/sm80.md
      - Softmax: design/softmax.md
      - TMA: design/tma.md
      - Triton: design/triton.md
      - One token, one result: design/one-result.md
