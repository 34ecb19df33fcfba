"""Callers of FlashInfer 0.7.8 pass arguments by position and rely on defaults. A bare name has none, or None."""

import inspect

import pytest

import jitattn
from tests.api.wrappers.batches import DECODE, MLA, PAGED, RAGGED

START = "float_workspace_buffer kv_layout='NHD' use_cuda_graph=False"
JIT = "backend='auto' jit_args jit_kwargs"
MASKS = "head_dim_vo custom_mask packed_custom_mask causal=False pos_encoding_mode='NONE' use_fp16_qk_reduction=False"
TYPES = "q_data_type='float16' kv_data_type o_data_type"
ITEMS = "non_blocking=True prefix_len_ptr token_pos_in_items_ptr token_pos_in_items_len=0 max_item_len_ptr"
SPLITS = "fixed_split_size disable_split_kv=False"
SCORES = "window_left=-1 logits_soft_cap sm_scale rope_scale rope_theta"

POSITIONAL = {
    RAGGED: f"{START} qo_indptr_buf kv_indptr_buf custom_mask_buf mask_indptr_buf {JIT} variant_owns_mask=False",
    RAGGED.plan: f"""qo_indptr kv_indptr num_qo_heads num_kv_heads head_dim_qk {MASKS} {SCORES} {TYPES} {ITEMS} {SPLITS}
        seq_lens seq_lens_q max_token_per_sequence max_sequence_kv v_indptr o_indptr qo_indptr_cpu kv_indptr_cpu
        uniform_q_len use_token_head_sf=False""",
    RAGGED.forward: f"q k v causal=False pos_encoding_mode='NONE' use_fp16_qk_reduction=False {SCORES}",
    PAGED: f"""{START} qo_indptr_buf paged_kv_indptr_buf paged_kv_indices_buf paged_kv_last_page_len_buf custom_mask_buf
        mask_indptr_buf {JIT} variant_owns_mask=False max_total_num_rows""",
    PAGED.plan: f"""qo_indptr paged_kv_indptr paged_kv_indices paged_kv_last_page_len num_qo_heads num_kv_heads
        head_dim_qk page_size {MASKS} sm_scale window_left=-1 logits_soft_cap rope_scale rope_theta {TYPES} {ITEMS}
        seq_lens seq_lens_q block_tables max_token_per_sequence max_sequence_kv {SPLITS} uniform_q_len
        use_token_head_sf=False""",
    PAGED.forward: f"""q paged_kv_cache causal=False pos_encoding_mode='NONE' use_fp16_qk_reduction=False k_scale
        v_scale {SCORES}""",
    DECODE: f"""{START} use_tensor_cores=False paged_kv_indptr_buffer paged_kv_indices_buffer
        paged_kv_last_page_len_buffer {JIT}""",
    DECODE.plan: f"""indptr indices last_page_len num_qo_heads num_kv_heads head_dim page_size pos_encoding_mode='NONE'
        window_left=-1 logits_soft_cap {TYPES} data_type sm_scale rope_scale rope_theta non_blocking=True block_tables
        seq_lens {SPLITS} q_len_per_req=1""",
    DECODE.forward: f"q paged_kv_cache pos_encoding_mode='NONE' q_scale k_scale v_scale {SCORES}",
    MLA: """float_workspace_buffer use_cuda_graph=False qo_indptr kv_indptr kv_indices kv_len_arr backend='auto'
        fp8q_backend='auto'""",
    MLA.plan: """qo_indptr kv_indptr kv_indices kv_len_arr num_heads head_dim_ckv head_dim_kpe page_size causal sm_scale
        q_data_type kv_data_type use_profiler=False""",
    MLA.run: """q_nope q_pe ckv_cache kpe_cache out lse return_lse=False profiler_buffer kv_len page_table
        return_lse_base_on_e=False o_scale""",
    jitattn.merge_state: "v_a s_a v_b s_b",
    jitattn.merge_states: "v s",
    jitattn.merge_state_in_place: "v s v_other s_other mask",
}
POSITIONAL |= {wrapper.forward_return_lse: POSITIONAL[wrapper.forward] for wrapper in (RAGGED, PAGED, DECODE)}


@pytest.mark.parametrize("function", POSITIONAL, ids=lambda function: function.__qualname__)
def test_order_and_defaults(function):
    assert [
        name if each.default in (None, each.empty) else f"{name}={each.default!r}"
        for name, each in inspect.signature(function).parameters.items()
        if each.kind is each.POSITIONAL_OR_KEYWORD and name != "self"
    ] == POSITIONAL[function].split()
