"""FlashInfer's interface: `plan` once a batch, and `run` once a layer. docs/plan-run.md is its guide."""
