"""A user's own score_mod and mask_mod, on their way into a kernel or into the fallback."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from jitattn.integrations.transformers import positions
from jitattn.integrations.transformers.mask import Mask
from jitattn.integrations.transformers.packing import Packing
from jitattn.integrations.transformers.positions import KEY_SHIFT, LAST, QUERY_SHIFT, ROW
from jitattn.integrations.transformers.reading import has_cross_attention
from jitattn.integrations.transformers.terms import Terms, located

Hook: TypeAlias = Callable[..., Any]


class UserVariant(NamedTuple):
    name: str
    score_mod: Hook | None
    mask_mod: Hook | None

    def check(
        self, module: object, mask: object, packing: Packing | None, window: tuple[int, int], q: int, kv: int
    ) -> None:
        """Raises where nothing says which position a token has. `q` and `kv` count a row's queries and keys."""
        if reason := _unknown_positions(getattr(module, "config", None), mask, packing, window, q, kv):
            raise NotImplementedError(
                f"attn_implementation={self.name!r} has hooks, which need each token's position, but {reason}. "
                "Use attn_implementation='jitattn', which has none."
            )

    def for_kernel(self, mask: Mask | None, packing: Packing | None, query: Tensor, key: Tensor) -> dict[str, Any]:
        """The hooks as keywords. They are the same graph whatever the batch and the cache, and so the same kernel."""
        places = mask.places if mask and not packing else None
        if places is None or places.device != query.device:
            places = positions.places(mask, packing, query, key)
            if mask and not packing:
                mask.places = places
        _, score_mod, mask_mod = self

        def placed_score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
            return score_mod(score, *_placed(places, b, h, q_idx, kv_idx))  # type: ignore[misc]

        def placed_mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
            return mask_mod(*_placed(places, b, h, q_idx, kv_idx))  # type: ignore[misc]

        return {
            "score_mod": None if score_mod is None else placed_score_mod,
            "mask_mod": None if mask_mod is None else placed_mask_mod,
        }

    def over_terms(self, terms: Terms, queries: Tensor, keys: Tensor, dtype: torch.dtype) -> dict[str, Any]:
        """As `for_kernel`, after a mask or a bias that is a tensor. Takes the tokens' positions."""
        (_, score_mod, mask_mod), (visible, bias, origins) = self, terms
        rows = len(visible if bias is None else bias)  # type: ignore[arg-type]
        queries, keys = (each.to(origins.device, torch.int32).expand(rows, -1) for each in (queries, keys))
        own, hidden = terms.hooks(), torch.finfo(dtype).min / 2
        add_bias, is_visible = own["score_mod"], own["mask_mod"]

        def placed(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> tuple[Tensor, ...]:
            row, h, i, j = located(origins, b, h, q_idx, kv_idx)
            return row, h, queries[row, i], keys[row, j]

        def both_score_mods(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
            score = score if add_bias is None else add_bias(score, b, h, q_idx, kv_idx)
            return score if score_mod is None else score_mod(score, *placed(b, h, q_idx, kv_idx))

        def both_mask_mods(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
            kept = True if is_visible is None else is_visible(b, h, q_idx, kv_idx)
            if bias is not None:  # a score_mod could lift a pair that an additive mask hides
                kept = kept & (bias[located(origins, b, h, q_idx, kv_idx)].float() > hidden)
            return kept if mask_mod is None else kept & mask_mod(*placed(b, h, q_idx, kv_idx))

        return {"score_mod": None if add_bias is score_mod is None else both_score_mods, "mask_mod": both_mask_mods}

    def applied(self, queries: Tensor, keys: Tensor, scores: Tensor, visible: Tensor) -> Tensor:
        """For the fallback. Takes the tokens' positions, and gives the new scores with -inf for hidden pairs."""
        from jitattn.hooks import eager
        from jitattn.hooks.trace import tracer  # a model with no hooks need not import the tracer

        bound = tracer.bind(self.score_mod, () if self.mask_mod is None else (self.mask_mod,))  # refuses as kernels do
        b, h = (torch.arange(count, dtype=torch.int32, device=scores.device) for count in scores.shape[:2])
        indices = b.view(-1, 1, 1, 1), h.view(-1, 1, 1), queries.int()[:, None, :, None], keys.int()[:, None, None]
        hooks = eager.TileHooks(bound, indices, raises=scores.is_cpu)
        visible, spoilt = hooks.narrowed(visible)
        return hooks.modified(scores, visible, spoilt).where(visible, -torch.inf)


def _placed(places: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> tuple[Tensor, ...]:
    """Padding takes the position of the nearest token, so that a hook meets no index that is not real."""
    last = places[b, LAST]
    q_idx = torch.minimum(q_idx + places[b, QUERY_SHIFT], last).clamp(min=0)
    return places[b, ROW], h, q_idx, torch.minimum(kv_idx + places[b, KEY_SHIFT], last)


def _unknown_positions(
    config: Any, mask: object, packing: Packing | None, window: tuple[int, int], q: int, kv: int
) -> str | None:
    if has_cross_attention(config):
        return "the model has cross-attention, which is not told where its queries stand"
    if isinstance(mask, Mask):
        if packing and mask.arguments.get("kv_offset"):
            return "the batch is packed and the cache has dropped keys"
        if mask.window[1] == 0 or mask.has_terms:
            return None
        first_query = mask.arguments.get("q_offset", 0) - mask.arguments.get("kv_offset", 0)
        if not isinstance(first_query, Tensor) and first_query + q == kv:
            return None
    elif q == kv or (mask is None and window == (-1, 0)):  # behind a window, a cache may have dropped keys
        return None
    elif mask is not None:
        return "its mask is a 4-D tensor, which does not say where the cached keys stand"
    return f"a layer has {q} queries for {kv} keys, and no mask that says where they stand among them"
