"""Calls that break a compiled graph, each with its reason. Importing this imports Dynamo, which takes a second."""

import torch

from jitattn.dispatch import lookup, sparse

dispatch = torch.compiler.disable(  # type: ignore[no-untyped-call]
    lookup.dispatch,
    reason="jitattn's operators have gradients only for q, k, v and sinks, and must see all that hooks read",
)
dispatch_sparse = torch.compiler.disable(  # type: ignore[no-untyped-call]
    sparse.dispatch_sparse, reason="the operator of sparse attention has no gradients"
)
