import pytest
import torch

from jitattn.api import sdpa

diffusers = pytest.importorskip("diffusers")


def flux():
    sizes = {"attention_head_dim": 64, "num_attention_heads": 2, "axes_dims_rope": (16, 24, 24), "in_channels": 4}
    model = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, joint_attention_dim=32, pooled_projection_dim=32, **sizes
    )
    images = {"hidden_states": torch.randn(2, 150, 4), "img_ids": torch.randint(12, (150, 3)).float()}
    text = {"encoder_hidden_states": torch.randn(2, 20, 32), "pooled_projections": torch.randn(2, 32)}
    return model, images | text | {"txt_ids": torch.zeros(20, 3), "timestep": torch.rand(2)}


def wan():
    sizes = {"attention_head_dim": 64, "num_attention_heads": 2, "in_channels": 4, "out_channels": 4, "ffn_dim": 64}
    model = diffusers.WanTransformer3DModel(num_layers=2, text_dim=32, freq_dim=32, rope_max_seq_len=32, **sizes)
    video = {"hidden_states": torch.randn(2, 4, 3, 14, 14), "timestep": torch.rand(2) * 1000}
    return model, video | {"encoder_hidden_states": torch.randn(2, 20, 32)}


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", torch.float32, 1e-5), pytest.param("cuda", torch.float16, 5e-3, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize(("make", "layers"), [(flux, 2), (wan, 4)])
@torch.no_grad()
def test_a_transformer_matches_sdpa(make, layers, device, dtype, tolerance, monkeypatch):
    import jitattn.integrations.diffusers

    torch.manual_seed(0)
    model, inputs = make()
    model, inputs = model.to(device, dtype).eval(), {name: each.to(device, dtype) for name, each in inputs.items()}
    model.set_attention_backend("native")
    want, fallbacks = model(**inputs).sample, jitattn.stats()["fallbacks"]
    calls, attend = [], sdpa.attend
    monkeypatch.setattr(sdpa, "attend", lambda *given, **named: calls.append(1) or attend(*given, **named))
    model.set_attention_backend("jitattn")
    torch.testing.assert_close(model(**inputs).sample, want, rtol=tolerance, atol=tolerance)
    assert (len(calls), jitattn.stats()["fallbacks"]) == (layers, fallbacks)


def test_a_mask_over_each_requests_keys_under_the_context_manager():
    import jitattn.integrations.diffusers  # noqa: F401

    dispatch = diffusers.models.attention_dispatch
    q, kv, mask = torch.randn(2, 5, 2, 16), torch.randn(2, 7, 2, 16), torch.arange(7) < torch.tensor([[7], [3]])
    with dispatch.attention_backend("jitattn"):
        got = dispatch.dispatch_attention_fn(q, kv, kv, mask)
        assert not dispatch.dispatch_attention_fn(q, kv, kv, dropout_p=1.0).any()
    torch.testing.assert_close(got, dispatch.dispatch_attention_fn(q, kv, kv, mask, backend="native"))
