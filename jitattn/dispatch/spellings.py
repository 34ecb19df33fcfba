"""What the callers of each entry point know the options as, for messages."""

from jitattn.core.options import OPTIONS

# The values of the option `entry`.
PLAIN, KVCACHE, PAGED_DECODE, PLANNED, SPARSE = range(5)

_SPELLINGS = {
    PLAIN: {},
    KVCACHE: {"k": "k_cache", "v": "v_cache", "seqused_k": "cache_seqlens"},
    PAGED_DECODE: {
        "q": "query",
        "k": "key_cache",
        "v": "value_cache",
        "page_table": "block_table",
        "seqused_k": "seq_lens",
        "softmax_scale": "scale",
        "max_seqlen_k": "max_seq_len",
    },
    PLANNED: {
        "page_table": "paged_kv_indices",
        "qv": "q_nope",
        "softmax_scale": "sm_scale",
        "softcap": "logits_soft_cap",
    },
    SPARSE: {"k": "kv"},
}

# By entry point, and then by option.
NAMES = {
    entry: {name: option.shown_as or name for name, option in OPTIONS.items()} | own
    for entry, own in _SPELLINGS.items()
}
