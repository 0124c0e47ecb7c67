"""All of msprobe's interface that knows PyTorch."""
