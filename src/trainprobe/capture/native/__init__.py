"""The native PyTorch recorder: its C++ sources, and how they are built."""
