"""A build of FlashAttention-3 in plain torch, with SGLang's interface and the real one's habits.

The tests publish this file as a kernel repository, so it imports nothing of the project's.
"""

import torch


def attend(q, k, v, scale, window=(-1, -1), chunk=0, softcap=0.0, qv=None, masked=-torch.inf):
    """One request, in float32. `masked` stands for minus infinity, in a score that is not scaled yet."""
    k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("ihd,jhd->ihj", q.float(), k)
    if qv is not None:
        scores += torch.einsum("ihd,jhd->ihj", qv.float(), v)
    if softcap:
        scores, scale = torch.tanh(scores * scale / softcap), softcap
    p, j = torch.arange(len(k) - len(q), len(k))[:, None, None], torch.arange(len(k))
    hidden = ((j < p - window[0]) & (window[0] >= 0)) | ((j > p + window[1]) & (window[1] >= 0))
    if chunk:
        hidden |= j // chunk != p // chunk
    scores = scores.masked_fill(hidden, masked) * scale
    lse = scores.logsumexp(-1)
    return torch.einsum("ihj,jhd->ihd", scores.softmax(-1).masked_fill(lse[..., None] == -torch.inf, 0), v), lse


def _place(request, tensor, offsets, lengths, bound):
    """The request's rows. A length above the bound is cut off, as it is by a grid."""
    start, stop = (0, tensor.shape[1]) if offsets is None else offsets[request : request + 2].tolist()
    length = min(stop - start if lengths is None else int(lengths[request]), stop if bound is None else bound)
    return (request, slice(length)) if offsets is None else slice(start, start + length)


def forward(
    q, k, v, *, qv, cu_seqlens_q, max_seqlen_q, softmax_scale, causal, window_size, attention_chunk, softcap,
    num_splits, sm_margin=0, cu_seqlens_k=None, max_seqlen_k=None, seqused_q=None, seqused_k=None, page_table=None,
    cache_batch_idx=None, cache_leftpad=None, q_descale=None, k_descale=None, v_descale=None,
):  # fmt: skip
    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    assert q.dtype == k.dtype and 0 <= num_splits <= 256 and sm_margin < 132
    assert all(each is None or each.shape == (batch, k.shape[-2]) for each in (q_descale, k_descale, v_descale))
    out = torch.full((*q.shape[:-1], v.shape[-1]), torch.nan)  # padding rows are never written
    lse = torch.full(q.shape[:-1], torch.nan if k.numel() else torch.inf)
    for request in range(batch if k.numel() else 0):
        rows = _place(request, q, cu_seqlens_q, seqused_q, max_seqlen_q)
        row = request if cache_batch_idx is None else int(cache_batch_idx[request])
        if cu_seqlens_k is not None:
            keys, values = (each[_place(request, k, cu_seqlens_k, seqused_k, max_seqlen_k)].float() for each in (k, v))
        else:
            first = 0 if cache_leftpad is None else int(cache_leftpad[request])
            slots = torch.arange(first, k.shape[1] if seqused_k is None else int(seqused_k[request]))
            at = (row, slots) if page_table is None else (page_table[row, slots // k.shape[1]], slots % k.shape[1])
            keys, values = k.float()[at], v.float()[at]  # pages left of a window too
        queries, keys, values = (
            each
            if descale is None
            else each * descale[request].repeat_interleave(each.shape[1] // k.shape[-2])[:, None]
            for each, descale in [(q[rows].float(), q_descale), (keys, k_descale), (values, v_descale)]
        )
        window = (window_size[0], 0 if causal else window_size[1])
        second = None if qv is None else qv[rows]
        out[rows], lse[rows] = attend(queries, keys, values, softmax_scale, window, attention_chunk, softcap, second)
    return out.to(torch.bfloat16 if q.itemsize == 1 else q.dtype), lse.transpose(-1, -2).contiguous()


def flash_attn_varlen_func(q, k, v, *, attention_chunk=0, page_table=None, return_softmax_lse=False, **keywords):
    out, lse = forward(q, k, v, attention_chunk=attention_chunk, **keywords)  # the real one drops the page table too
    return (out, lse, None, None) if return_softmax_lse else out


def flash_attn_with_kvcache(q, k_cache, v_cache, *, cache_seqlens, return_softmax_lse=False, **keywords):
    out, lse = forward(q, k_cache, v_cache, seqused_k=cache_seqlens, **keywords)
    return (out, lse, None, None) if return_softmax_lse else out
