"""A user's variant that depends on every index, and on no mere difference of them. Also what it must give."""

import torch
import transformers

from jitattn.integrations.transformers import register
from tests.integrations.models import under


def hooks_for(rows, longest, device="cpu"):
    """The table covers the real tokens and no more."""
    table = 2 * torch.randn(rows, longest, generator=torch.Generator().manual_seed(2)).to(device)

    def score_mod(score, b, h, q_idx, kv_idx):
        return score * (1 + 0.2 * (q_idx % 3)) + table[b, kv_idx] * table[b, q_idx].sigmoid() * (h % 4 - 1.5)

    def mask_mod(b, h, q_idx, kv_idx):
        return ((2 * q_idx + kv_idx + b + h) % 5 != 0) | (q_idx == kv_idx)

    return {"score_mod": score_mod, "mask_mod": mask_mod}


def with_hooks(hooks, model):
    register("mine", **hooks)
    return under("mine", model)


def alone(model, hooks, ids, row):
    """The output for one sequence, with no padding, no cache and nothing of jitattn."""

    def attend(module, q, k, v, mask, scaling, softcap=None, s_aux=None, **_):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q @ k.mT * scaling
        scores = (softcap * (scores / softcap).tanh() if softcap else scores).float()
        h, position = (torch.arange(count, device=q.device) for count in q.shape[1:3])
        indices = row, h[:, None, None], position[:, None], position
        if "score_mod" in hooks:
            scores = hooks["score_mod"](scores, *indices)
        if "mask_mod" in hooks:
            scores = scores.where(hooks["mask_mod"](*indices), -torch.inf)
        scores = scores if mask is None else scores.where(mask == 0, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if s_aux is None else total.logaddexp(s_aux[:, None, None].float())
        return ((scores - total).exp().nan_to_num().to(v.dtype) @ v).transpose(1, 2), None

    transformers.AttentionInterface.register("alone", attend)
    transformers.AttentionMaskInterface.register("alone", transformers.masking_utils.eager_mask)
    return under("alone", model)(ids[None])[0][0]
