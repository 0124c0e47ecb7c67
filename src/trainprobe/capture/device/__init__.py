"""Fingerprints tensors on an accelerator."""
