"""Lossy all-reduce with error feedback.

Every method works the same way. A member scales its input by its share of the result (1 for a sum, its
fraction of the weights for a mean) and adds its residual, in float32. It sends a small form of that, and what
the small form leaves out becomes its next residual. So nothing is dropped, only delayed:

    the results so far + the members' residuals = the exact results so far

With `feedback` below 1 the residual is multiplied by it after each call, and the rest is dropped on purpose.

Residuals are in the units of the result, so they keep their meaning when the members or the weights change. A
member that leaves takes its residual with it, and a newcomer starts from zero.

The repairable result is the small form. Every member decodes the same bytes with the same arithmetic.
"""

from ringlet._collectives.compression.operation import CompressedAllReduce, Compression, refuse_auto

__all__ = ["CompressedAllReduce", "Compression", "refuse_auto"]
