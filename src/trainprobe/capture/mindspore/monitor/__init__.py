"""The monitor of a MindSpore training in PyNative mode."""
