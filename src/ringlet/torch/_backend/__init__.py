"""The torch.distributed backend. `_ringlet_torch_entry` registers it, and imports it on first use."""
