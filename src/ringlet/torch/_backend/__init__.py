"""The torch.distributed backend. `_ringlet_torch_entry` registers it, and imports it on first use."""

from ringlet.torch._backend.startup import create_group, rendezvous

__all__ = ["create_group", "rendezvous"]
