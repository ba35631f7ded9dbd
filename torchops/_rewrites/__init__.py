"""The calls in Dynamo's graph that the compiled switch swaps, and when.

Our operators are opaque to Inductor, so a swap must beat the library call that Inductor would be left with. Plain
reductions are not here: it fuses them with their neighbours.
"""

from torchops._rewrites import patterns, products, solves

REWRITES = (*products.REWRITES, *solves.REWRITES, *patterns.REWRITES)
