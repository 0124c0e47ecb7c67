"""Reads the kernel dumps and the IR of MindSpore's graph mode, without MindSpore."""
