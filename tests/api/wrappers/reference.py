"""FlashInfer's attention, straight from its formulas. It shares no code with the product."""

import math

import torch

from tests.api.wrappers.batches import FP8


def slopes_for(heads):
    n = 2 ** math.floor(math.log2(heads))
    return torch.tensor([2 ** (-8 * (h + 1) / n if h < n else -4 * (2 * (h - n) + 1) / n) for h in range(heads)])


def _rotated(tokens, positions, theta, scale):
    half = tokens.shape[-1] // 2
    angles = positions.double()[:, None, None] * theta ** (-torch.arange(half).double() / half) / scale
    turned = torch.complex(tokens[..., :half].double(), tokens[..., half:].double()) * (1j * angles).exp()
    return torch.cat((turned.real, turned.imag), -1).float()


def attend(
    batch,
    b,
    dtype,
    causal=False,
    window_left=-1,
    logits_soft_cap=None,
    sm_scale=None,
    pos_encoding_mode="NONE",
    rope_theta=1e4,
    rope_scale=1.0,
    q_rope_offset=None,
    k_rope_offset=None,
    slopes=None,
    masks=None,
    sinks=None,
    q_scale=1.0,
    k_scale=1.0,
    v_scale=1.0,
    score_mod=None,
    mask_mod=None,
    softmax=True,
):
    """Request b's out and base-2 LSE. In a 16-bit `dtype` this is plain PyTorch, whose error sets the bound."""

    def step(values):
        return values.to(dtype).float()

    def scaled(tokens, scale):
        factor = scale.cpu().expand(len(batch.lengths), batch.kv_heads)[b, :, None] if torch.is_tensor(scale) else scale
        return step(tokens.float() * factor).repeat_interleave(batch.heads // batch.kv_heads, 1)

    q, k, v = step(batch.qs[b].float() * q_scale), scaled(batch.ks[b], k_scale), scaled(batch.vs[b], v_scale)
    i, j = torch.arange(len(q))[:, None, None], torch.arange(len(k))
    p, h = i + len(k) - len(q), torch.arange(batch.heads)[:, None]
    if pos_encoding_mode == "ROPE_LLAMA":
        at = p.flatten() if q_rope_offset is None else q_rope_offset.cpu().split(batch.queries)[b]
        q = step(_rotated(q, at, rope_theta, rope_scale))
        k = step(_rotated(k, j + (0 if k_rope_offset is None else int(k_rope_offset[b])), rope_theta, rope_scale))
    if hasattr(batch, "nopes"):
        q, k = torch.cat((q, step(batch.nopes[b].float() * q_scale)), -1), torch.cat((k, v), -1)

    s = step(torch.einsum("ihd,jhd->ihj", q, step(k * (batch.head_dim**-0.5 if sm_scale is None else sm_scale))))
    if logits_soft_cap:
        s = step(logits_soft_cap * torch.tanh(s / logits_soft_cap))
    if pos_encoding_mode == "ALIBI":
        s = s + (slopes_for(batch.heads) if slopes is None else slopes)[:, None] * (j - i)
    if score_mod:
        s = score_mod(s, torch.tensor(b), h, p, j)

    seen = masks[b][:, None] if masks else (j <= p) | (not causal)
    if window_left >= 0:
        seen = seen & (j >= p - window_left)
    if mask_mod:
        seen = seen & mask_mod(torch.tensor(b), h, p, j)
    if softmax:
        sink = s.new_full((batch.heads,), -math.inf) if sinks is None else sinks.cpu()
        s = s.masked_fill(~seen, -math.inf)
        lse = torch.cat((s, sink[:, None].expand(len(q), -1, 1)), -1).logsumexp(-1)
        s = (s - lse[..., None]).exp()
    weights = step(s.masked_fill(~seen, 0))
    if batch.kv_dtype == FP8 and dtype != torch.float32:
        weights = weights.to(FP8).float()
    return step(torch.einsum("ihj,jhd->ihd", weights, v)), lse / math.log(2) if softmax else None


def verify(batch, result, **settings):
    """By FlashAttention-3's rule: at most twice the error of plain PyTorch, or three times with a soft cap."""
    out, lse = result if isinstance(result, tuple) else (result, None)
    dtype = torch.bfloat16 if batch.dtype == FP8 else batch.dtype
    exact, plain = (
        [attend(batch, b, each, **settings) for b in range(len(batch.lengths))] for each in (torch.float32, dtype)
    )
    wanted = torch.cat([each[0] for each in exact]).to(dtype)
    slack = 2 * (wanted + 0.3 - 0.3 - wanted).abs().max().item()
    plain_error = (torch.cat([each[0] for each in plain]) - wanted).abs().max().item()
    bound = 1e-4 if dtype == torch.float32 else (3 if settings.get("logits_soft_cap") else 2) * plain_error + slack
    torch.testing.assert_close(out[: len(wanted)].float().cpu(), wanted.float(), rtol=0, atol=bound)
    if lse is not None:
        tolerance = 1e-2 if batch.kv_dtype == FP8 or settings.get("pos_encoding_mode") == "ROPE_LLAMA" else 1e-3
        wanted = torch.cat([each[1] for each in exact])
        torch.testing.assert_close(lse[: len(wanted)].cpu(), wanted, rtol=tolerance, atol=tolerance)
