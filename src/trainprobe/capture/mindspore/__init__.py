"""All that knows MindSpore while a training runs."""
