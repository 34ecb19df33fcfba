"""One rank's part under decode context parallelism, where ranks hold every so-manyth key. It needs no vLLM."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from jitattn.integrations.vllm import flash_attn_varlen_func


class Ranks(NamedTuple):
    gather: Callable[[Tensor], Tensor]  # the heads of all ranks
    # Takes this rank's output and LSE, (tokens, heads), for all heads. Gives those of all ranks for its own heads.
    combine: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    merge: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], object]  # into the first; LSEs are (heads, tokens)


def attend(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, ranks: Ranks, context: dict[str, Any], causal: bool, **options: Any
) -> None:
    """`context` has the arguments for this rank's keys of earlier steps. Every query sees all of those.

    A causal mask cannot be laid over scattered keys, so the step's own are read from `k` and `v`.
    """
    options["return_softmax_lse"] = True
    partial, partial_lse = flash_attn_varlen_func(ranks.gather(q), **context, **options)
    earlier, earlier_lse = ranks.combine(partial, partial_lse.T)
    keys = {"cu_seqlens_k": options["cu_seqlens_q"], "max_seqlen_k": options["max_seqlen_q"]}
    own, own_lse = flash_attn_varlen_func(q, k, v, causal=causal, **keys, **options)
    ranks.merge(out, earlier.contiguous(), earlier_lse.T.contiguous(), own, own_lse)
