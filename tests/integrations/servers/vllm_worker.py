"""The worker of the platform in vllm_on_cpu.py. It is imported in the engine's process, and replaces the operators."""

import collections

import torch
from vllm import _cpu_ops, _custom_ops, envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers import utils
from vllm.v1.attention.ops import dcp
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.integrations.servers.vllm_on_cpu import write_latent


def exact_linear(x, weight, bias=None):
    """Rounding from float64 hides the order of the sums, which depends on the batch."""
    return torch.nn.functional.linear(x.double(), weight.double(), bias if bias is None else bias.double()).to(x.dtype)


def plain_linear(layer, remove_weight):
    layer.cpu_linear = exact_linear if envs.VLLM_BATCH_INVARIANT else torch.nn.functional.linear


def weigh_part(out, lses, rank, *_, **__):
    """In place of `correct_attn_out`, whose launch fails in Triton's interpreter."""
    whole = lses.logsumexp(0)
    return (out * (lses[rank] - whole).exp().nan_to_num()[..., None]).to(out.dtype), whole


def gather_latent(batch_size, seq_starts, **arguments):
    _cpu_ops.gather_mla_context_cache_cpu(starts=seq_starts, **arguments)


def choose_keys(indexer, hidden, q_latent, positions, rotate):
    """In place of the indexer's `forward`. It keeps its keys in a dict, by their slots in the layer's cache."""
    if not (steps := get_forward_context().attn_metadata):
        return
    step, width = steps[indexer.prefix.replace(".indexer", ".attn")], indexer.rope_dim
    q = indexer.wq_b(q_latent)[0].unflatten(1, (indexer.n_head, -1))
    k, weights = indexer.wk_weights_proj(hidden)[0].split([indexer.head_dim, indexer.n_head], -1)
    k = indexer.k_norm(k)[:, None]
    q[..., :width], k[..., :width] = rotate(positions, q[..., :width], k[..., :width])
    cache = vars(indexer).setdefault("keys", collections.defaultdict(lambda: torch.zeros(indexer.head_dim)))
    cache.update(zip(step.slot_mapping.tolist(), k[:, 0].float(), strict=False))
    indexer.topk_indices_buffer.fill_(-1)
    for token, request in enumerate(step.req_id_per_token.tolist()):
        places = torch.arange(positions[token] + 1)
        slots = step.block_table[request, places // step.block_size] * step.block_size + places % step.block_size
        keys = torch.stack([cache[slot] for slot in slots.tolist()])
        scores = weights[token].float() @ (q[token].float() @ keys.T).relu()
        chosen = scores.topk(min(indexer.topk_tokens, len(scores))).indices
        indexer.topk_indices_buffer[token, : len(chosen)] = chosen


def adapt_mla(cache_dtype):
    from vllm.model_executor.models.deepseek_v2 import Indexer

    from jitattn.integrations.vllm import mla, sparse

    _custom_ops.concat_and_cache_mla, _custom_ops.cp_gather_cache = write_latent, gather_latent
    _custom_ops.concat_mla_q = lambda latent, rope, out: torch.cat((latent, rope), -1, out=out)
    Indexer.forward = choose_keys
    # Short prompts must take both paths. But on a CPU, vLLM cannot gather a prefix from an fp8 cache.
    most = 16 if cache_dtype == "auto" else 2**20
    mla.MLAMetadataBuilder.reorder_batch_threshold = sparse.MOST_ABSORBED_QUERIES = most


class Worker(CPUWorker):
    def __init__(self, vllm_config, *arguments, **keywords):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        utils.dispatch_cpu_unquantized_gemm = plain_linear
        batch_invariant.init_batch_invariance = lambda: None  # its Triton products are slow in the interpreter
        dcp.correct_attn_out = weigh_part
        if vllm_config.model_config.use_mla:
            adapt_mla(vllm_config.cache_config.cache_dtype)
        super().__init__(vllm_config, *arguments, **keywords)
