"""The margins of the rounding model. docs/rounding.md has the method."""

# A sketch may read an input's error 30% low and an output's 40% high, which makes 2; and two
# runs round independently, which makes up to 2 more.
SAFETY = 4.0
# The rules are first-order. Past this relative error in an input they promise nothing.
LINEAR_LIMIT = 0.25
