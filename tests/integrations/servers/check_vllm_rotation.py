"""Under vLLM's torch.compile, jitattn rotates the queries and keys of exactly the layers that it should."""

from types import SimpleNamespace

import pytest
import torch
from vllm import ir

from jitattn.integrations.vllm.rotation import RULES, rewrite
from tests.integrations.models import decoder
from tests.integrations.servers.check_vllm_engine import MLA, assert_generates_as_exactly_as_eager, start  # noqa: F401

COMPILED = {"mode": 3, "backend": "eager", "ir_enable_torch_wrap": True, "custom_ops": ["none"], "compile_sizes": []}
COMPILED |= {"cudagraph_mode": "NONE", "pass_config": {"fuse_rope_kvcache_cat_mla": False}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}


@pytest.fixture
def graphs_of(start, monkeypatch, tmp_path):  # noqa: F811
    """Checks what an engine generates, and gives each rank's graph with the key of its cache."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))

    def generate(model, **options):
        assert_generates_as_exactly_as_eager(model, lambda model: start(model, enforce_eager=False, **options))
        files = tmp_path.rglob("computation_graph.py")
        return [(each.read_text(), each.with_name("cache_key_factors.json").read_text()) for each in files]

    return generate


@pytest.mark.parametrize(
    ("family", "fields", "config", "is_fused"),
    [
        ("llama", {}, {}, True),  # on transformers' code
        ("gemma2", {"sliding_window": 20}, {}, True),
        ("deepseek_v3", MLA, {}, True),
        ("deepseek_v3", MLA | {"rope_parameters": YARN, "max_position_embeddings": 256}, {}, True),
        ("qwen3", {}, {}, False),  # with a norm before the rotation
        ("llama", {"head_dim": 24}, {}, False),
        ("llama", {}, {"splitting_ops": ["vllm::unified_attention_with_output"]}, False),
    ],
)
def test_the_compiled_engine_is_as_exact_as_eager(family, fields, config, is_fused, graphs_of):
    [(code, key)] = graphs_of(decoder(family, **fields), compilation_config=COMPILED | config)
    assert code.count("jitattn.rotate_and_attend") == 2 * is_fused
    if is_fused:
        assert RULES in key
        assert code.count(".index_select(") <= 1
        assert not any(name in code for name in ("ops.vllm.unified", "ops.vllm_ir.rotary_embedding", " = -x"))


@pytest.mark.parametrize(("family", "fields"), [("llama", {"num_key_value_heads": 1}), ("deepseek_v3", MLA)])
def test_context_parallel_ranks_get_rotated_keys(family, fields, graphs_of, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    graphs = graphs_of(decoder(family, **fields), compilation_config=COMPILED, **ranks)
    assert [code.count("jitattn.rotate_and_attend") for code, _ in graphs] == [2, 2]


class Traced(BaseException):
    pass


def fused(model, *inputs, takes_rotation=True):
    """How many layers are fused, and how often rows are looked up."""
    layers = {"layer": SimpleNamespace(impl=SimpleNamespace(takes_rotation=takes_rotation), qk_nope_head_dim=16)}

    def backend(graph, _):
        count = rewrite.fuse(graph, layers, torch.ops.jitattn.rotate_and_attend.default)
        graph.graph.lint()
        raise Traced(count, graph.code.count("index_select("))

    torch._dynamo.reset()
    with pytest.raises(Traced) as raised, ir.enable_torch_wrap():
        torch.compile(model, backend=backend, fullgraph=True)(*inputs)
    return raised.value.args


def attend(q, k, v, **more):
    out = torch.empty((len(q), 2, 32))
    q, k, v = (each.reshape(len(q), -1, 32) for each in (q, k, v))
    written = torch.ops.vllm.unified_kv_cache_update(k, v, "layer")
    torch.ops.vllm.unified_attention_with_output(q, k, v, out, "layer", kv_cache_dummy_dep=written, **more)
    return out


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("none", (2, 1)),
        ("positions", (2, 2)),
        *((change, (0, 0)) for change in ("result", "source", "table", "scale", "heads", "one", "output", "backend")),
    ],
)
def test_vllm_s_embedding_is_fused_only_if_nothing_interferes(change, expected):
    def model(projections, positions, table):
        outs = []
        for projection in projections:
            q, k, v = projection.split([64, 32, 32], -1)
            q_out, k_out = ir.ops.rotary_embedding(positions, q, k, 16 if change == "heads" else 32, table, True)
            if change in ("result", "source", "table"):
                {"result": q_out, "source": projection, "table": table}[change].mul_(2)
            more = {"output_scale": table[0, 0]} if change == "output" else {}
            outs.append(attend(q_out * 2 if change == "scale" else q_out, k if change == "one" else k_out, v, **more))
            if change == "positions":
                positions.add_(1)
        return outs

    inputs = [torch.ones(3, 128), torch.ones(3, 128)], torch.arange(3), torch.ones(9, 16)
    assert fused(model, *inputs, takes_rotation=change != "backend") == expected


@pytest.mark.parametrize("change", ["none", "sign", "order", "tables", "one row", "axis"])
def test_transformers_embedding_is_fused_only_as_it_is_usually_spelled(change):
    def model(projection, cos, sin):
        def rotated(x, cos, sin):
            x = x.view(1, 2, -1, 32).transpose(1, 2)
            cos, sin = (each.unsqueeze(2 if change == "axis" else 1) for each in (cos, sin))
            first, second = (x[..., 16:], x[..., :16]) if change == "order" else (x[..., :16], x[..., 16:])
            swapped = torch.cat((second, -first) if change == "sign" else (-second, first), dim=-1)
            return (x * cos + swapped * sin).transpose(1, 2).reshape(2, -1)

        q, k, v = projection.split(64, -1)
        return attend(rotated(q, cos, sin), rotated(k, *((sin, cos) if change == "tables" else (cos, sin))), v)

    tables = (torch.ones(1, 1 if change == "one row" else 2, 32) for _ in range(2))
    assert fused(model, torch.ones(2, 192), *tables) == (change == "none", 0)


@pytest.mark.parametrize("change", ["none", "scale", "place", "read"])
def test_mla_s_embedding_is_fused_only_if_its_queries_go_straight_to_attention(change):
    def model(q, latent, rope, positions, table):
        turned, rope = ir.ops.rotary_embedding(positions, q[..., 16:], rope, 16, table, False)
        q[..., slice(16) if change == "place" else slice(16, None)] = turned
        if change == "scale":
            q *= 2
        read, out = q * 2 if change == "read" else None, torch.empty((3, 32))
        written = torch.ops.vllm.unified_mla_kv_cache_update(latent, rope, "layer", "auto", table)
        torch.ops.vllm.unified_mla_attention_with_output(q, latent, rope, out, "layer", kv_cache_dummy_dep=written)
        return out, read

    inputs = torch.ones(3, 2, 32), torch.ones(3, 64), torch.ones(3, 1, 16), torch.arange(3), torch.ones(9, 16)
    assert fused(model, *inputs) == (change == "none",) * 2
