"""Multi-head latent attention: all heads share one cache, whose compressed part is both keys and values."""

from typing import Any, Unpack

from torch import Tensor

from jitattn.api.wrappers import arguments, lengths
from jitattn.api.wrappers.arguments import FP8, DTypeLike, Hooks, RunKeywords, Sizes, positive, refuse
from jitattn.api.wrappers.graph_mode import Bounds, Buffer, GraphBuffers
from jitattn.api.wrappers.plan import Names
from jitattn.api.wrappers.results import Scale
from jitattn.api.wrappers.wrapper import Wrapper
from jitattn.core.scalars import count, real

_CSR = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")
_DENSE = ("cum_seq_lens_q", "block_tables", "seq_lens")


class BatchMLAPagedAttentionWrapper(Wrapper):
    """FlashInfer's class of this name. Queries are (tokens, heads, dim), and caches (pages, page_size, dim)."""

    _names = Names(q="q_pe", k="kpe_cache", v="ckv_cache", qv="q_nope")

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
        fp8q_backend: str = "auto",
    ) -> None:
        buffers = GraphBuffers(
            qo_indptr=Buffer("qo_indptr", qo_indptr),
            kv_indptr=Buffer("kv_indptr", kv_indptr),
            keys=Buffer("kv_len_arr", kv_len_arr),
            pages=Buffer("kv_indices", kv_indices),
        )
        super().__init__(float_workspace_buffer, "NHD", buffers if use_cuda_graph else None)

    def plan(
        self,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        num_heads: int | None = None,
        head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None,
        page_size: int | None = None,
        causal: bool | None = None,
        sm_scale: float | None = None,
        q_data_type: DTypeLike | None = None,
        kv_data_type: DTypeLike | None = None,
        use_profiler: bool = False,
        *,
        metadata: Any = None,
        cum_seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        max_q_len: int | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: DTypeLike | None = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
        **hooks: Unpack[Hooks],
    ) -> None:
        """Takes the pages as offsets into one list, or as a table, loose or as the attributes of `metadata`."""
        refuse(
            use_profiler=use_profiler, skip_softmax=skip_softmax, output_scale=output_scale != "none" and output_scale
        )
        arguments.one_of("lse_mode", lse_mode, ("none", "base2", "basee"))
        sizes = Sizes(
            heads=positive("num_heads", num_heads),
            kv_heads=1,
            head_dim=count("head_dim_kpe", head_dim_kpe),
            head_dim_v=positive("head_dim_ckv", head_dim_ckv),
            page_size=positive("page_size", page_size),
            **arguments.dtypes(q_data_type, kv_data_type, output_dtype, "output_dtype"),
        )
        scoring = arguments.scoring_of(causal=causal, sm_scale=real("sm_scale", sm_scale))
        given = [qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens]
        if metadata is not None:
            if any(tensor is not None for tensor in given):
                raise TypeError("Got both metadata and tensors that it would hold. Pass one or the other.")
            given = [getattr(metadata, name, None) for name in (*_CSR, *_DENSE)]
            max_q_len = getattr(metadata, "max_q_len", None) or max_q_len
        is_list, is_table = (any(tensor is not None for tensor in form) for form in (given[:4], given[4:]))
        if is_list and is_table and metadata is None:  # metadata may hold the same batch in both forms
            raise TypeError(f"Got some of {', '.join(_CSR)} and some of {', '.join(_DENSE)}. Pass one form alone.")
        is_table &= not is_list
        batch, pages = _from_table(sizes.page_size, *given[4:]) if is_table else _from_list(sizes.page_size, *given[:4])
        if max_q_len is None and batch.all_have(1):
            max_q_len = 1  # or a graph for decoding would be laid out for one request that has all the rows
        bounds = Bounds(queries=None if max_q_len is None else positive("max_q_len", max_q_len))
        self._plan(sizes, scoring, hooks, True, batch, pages, None, bounds)
        self._lse_mode = lse_mode

    def run(
        self,
        q_nope: Tensor | None = None,
        q_pe: Tensor | None = None,
        ckv_cache: Tensor | None = None,
        kpe_cache: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        query: Tensor | tuple[Tensor, Tensor] | None = None,
        kv_cache: Tensor | tuple[Tensor, Tensor] | None = None,
        ckv_scale: Scale = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: Scale = None,
        q_scale: Scale = None,
        sinks: Tensor | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        bmm1_scale: Scale = None,
        bmm2_scale: Scale = None,
        **keywords: Unpack[RunKeywords],
    ) -> Any:
        """Returns `out`, (tokens, heads, head_dim_ckv), or `(out, lse)` with `return_lse`."""
        if not (
            profiler_buffer is kv_len is page_table is ckv_scale_arr is None
            and o_scale is skip_softmax_threshold_scale_factor is bmm1_scale is bmm2_scale is None
        ):
            arguments.refuse_output_scale(o_scale)
            refuse(
                profiler_buffer=profiler_buffer,
                kv_len=kv_len,
                page_table=page_table,
                ckv_scale_arr=ckv_scale_arr,
                skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
                bmm1_scale=bmm1_scale is not None,
                bmm2_scale=bmm2_scale is not None,
            )
        attention = self._attention
        if attention is None or keywords:
            attention = self._for_one_run(None, keywords)
        sizes = attention.sizes
        if sizes.kv_dtype == FP8 and (ckv_scale is None or (kpe_scale is None and sizes.head_dim)):
            name = "ckv_scale" if ckv_scale is None else "kpe_scale"
            raise ValueError(f"{name} is None, but an fp8 cache needs its scale. Pass {name}=1.0 if it is not scaled.")
        if query is not None:
            q_nope, q_pe = _parts("query", query, q_nope is q_pe is None, sizes)
        if kv_cache is not None:
            ckv_cache, kpe_cache = _parts("kv_cache", kv_cache, ckv_cache is kpe_cache is None, sizes)
        q, k = (q_pe, _with_head("kpe_cache", kpe_cache)) if sizes.head_dim else (None, None)
        if (return_lse or lse is not None) and self._lse_mode == ("base2" if return_lse_base_on_e else "basee"):
            raise ValueError(
                f"return_lse_base_on_e is {return_lse_base_on_e}, but the plan's lse_mode is {self._lse_mode!r}."
            )
        v, scales = _with_head("ckv_cache", ckv_cache), (q_scale, kpe_scale, ckv_scale)
        is_plain = q_scale is kpe_scale is ckv_scale is sinks is lse is None and not return_lse
        if is_plain and (result := attention.run_plainly(q, k, v, q_nope, out)) is not None:
            return result
        base = "ln" if return_lse_base_on_e else "log2"
        return self._attend(attention, q, k, v, q_nope, sinks, scales, out, lse, return_lse, base, "NH")


def _from_list(page_size: int, *tensors: object) -> tuple[lengths.Lengths, tuple[str, object]]:
    qo_indptr, kv_indptr, kv_indices, kv_len_arr = tensors
    queries = lengths.spans("qo_indptr", qo_indptr)
    pages = lengths.spans("kv_indptr", kv_indptr, queries.size)
    return lengths.with_stated_keys(queries, pages, page_size, "kv_len_arr", kv_len_arr), ("kv_indices", kv_indices)


def _from_table(page_size: int, *tensors: object) -> tuple[lengths.Lengths, tuple[str, object]]:
    cum_seq_lens_q, table, seq_lens = tensors
    queries = lengths.spans("cum_seq_lens_q", cum_seq_lens_q)
    if not isinstance(table, Tensor) or table.ndim != 2 or len(table) != queries.size:
        found = f"shape {tuple(table.shape)}" if isinstance(table, Tensor) else f"type {type(table).__name__}"
        raise ValueError(f"block_tables has {found}, but must be a tensor of ({queries.size}, pages).")
    pages = lengths.Spans("block_tables", table.shape[1], queries.size)
    return lengths.with_stated_keys(queries, pages, page_size, "seq_lens", seq_lens), ("block_tables", table.flatten())


def _parts(name: str, given: object, is_alone: bool, sizes: Sizes) -> tuple[Any, ...]:
    """The compressed part and the positional one."""
    if not is_alone:
        raise TypeError(f"Got both {name} and its parts. Pass one or the other.")
    if isinstance(given, (tuple, list)) and len(given) == 2:
        return tuple(given)
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} has type {type(given).__name__}, but must be a tensor or a pair of them.")
    if given.shape[-1:] != (sizes.head_dim_v + sizes.head_dim,):
        raise ValueError(
            f"{name} has shape {tuple(given.shape)}, but the plan has {sizes.head_dim_v} + {sizes.head_dim} channels."
        )
    return tuple(given.split_with_sizes((sizes.head_dim_v, sizes.head_dim), -1))


def _with_head(name: str, cache: Tensor | None) -> Tensor:
    if not isinstance(cache, Tensor):
        raise TypeError(f"{name} has type {type(cache).__name__}, but must be a torch.Tensor.")
    if cache.ndim != 3:
        raise ValueError(f"{name} has shape {tuple(cache.shape)}, but must be (pages, page_size, dim).")
    return cache.unsqueeze(2)
