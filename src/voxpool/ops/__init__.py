"""The model's operations: `reference.Ops` in plain PyTorch, and `fused.TritonOps` where a kernel is faster."""
