"""In place of SGLang's compiled operators, which need a GPU. Its engine imports many, and on a CPU calls only
these, for a chain of drafts.
"""

import sys

import torch

sys.modules["sgl_kernel.flash_attn"] = sys.modules[__name__]  # SGLang 0.5 imports it, whatever a subclass calls


def build_tree_kernel_efficient_cpu(*arguments):
    from sglang.kernels.ops.speculative import spec_tree

    spec_tree.sgl_build_tree_kernel_triton(*arguments)


def verify_tree_greedy_cpu(**arguments):
    from sglang.kernels.ops.speculative import spec_tree

    spec_tree.verify_tree_greedy_triton(**{name.replace("retrive", "retrieve"): arguments[name] for name in arguments})


def fill_bonus_tokens_cpu(tokens, counts, out, stride):
    out.copy_(tokens.view(-1, stride)[torch.arange(len(counts)), counts - 1])


def assign_extend_cache_locs_cpu(rows, table, starts, ends, out, _):
    slots = torch.cat([table[row, start:end] for row, start, end in zip(rows, starts, ends, strict=True)])
    out[: len(slots)] = slots


def assign_draft_cache_locs_contiguous_cpu(rows, table, lengths, out, width, topk, steps):
    assign_extend_cache_locs_cpu(rows, table, lengths, lengths + topk * steps, out, width)


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, _):
    for row, start, end, own in zip(rows, starts, ends, slots.split((ends - starts).tolist()), strict=True):
        table[row, start:end] = own


def copy_all_layer_kv_cache_cpu(addresses, strides, targets, sources):
    assert torch.equal(targets, sources), "only a tree of drafts moves keys"


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU.")

    return missing
