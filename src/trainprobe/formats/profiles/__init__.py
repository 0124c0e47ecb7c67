"""Reads the captures of msprof, torch_npu, MindSpore and Kineto."""
