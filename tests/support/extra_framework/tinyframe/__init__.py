"""A framework of one class, on NumPy, that trainprobe does not know."""


class Layer:
    """Applies its function, and then its children in turn."""

    def __init__(self, function=lambda x: x, **children):
        self.function, self.children = function, children

    def __call__(self, x):
        x = self.function(x)
        for child in self.children.values():
            x = child(x)
        return x
