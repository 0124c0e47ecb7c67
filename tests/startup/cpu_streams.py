"""Gives PyTorch 2.6 the two methods that FSDP2 needs on a CPU, and that later releases have."""

import torch

if not hasattr(torch.cpu.Stream, "record_event"):
    torch.cpu.Stream.record_event = lambda self: None
    torch.cpu.Stream.wait_event = lambda self, event: None
