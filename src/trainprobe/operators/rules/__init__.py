"""Error rules: how the errors of a call's inputs show in one of its results.

A rule returns two L2 distances: the typical error of the result, and what must be added for
errors that sit where the operator is most sensitive. `allowance` adds the result's own rounding.
"""
