"""Small transformers models with random weights, and batches for them."""

import torch
import transformers

import jitattn.integrations.transformers  # noqa: F401

WINDOW = 6
SIZES = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
DECODER = SIZES | TOKENS | {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.15}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
}
CHUNKED = {"attention_chunk_size": 4, "intermediate_size_mlp": 32, "moe_layers": [], "no_rope_layers": [1, 0]}
CLOSE = {"atol": 5e-5, "rtol": 1e-4}
BATCHES = {
    "unpadded": ("xxxxxxxxxxx", "xxxxxxxxxxx"),
    "left": ("xxxxxxxxxxx", "...xxxxxxxx", "..........x"),
    "right": ("xxxxxxxxxxx", "xxxxxxxx...", "x.........."),
    "both": ("..xxxxxxxx.", "xxxxxxxx...", "....xxxxxxx"),
    "short": ("xxx", ".xx"),  # the window fills up during generation
}
POSITIONS = torch.tensor([[*range(9), *range(1), *range(4)]])


def build(family, kind=transformers.AutoModelForCausalLM, **fields):
    torch.manual_seed(0)
    return kind.from_config(transformers.AutoConfig.for_model(family, **fields), attn_implementation="jitattn").eval()


def decoder(family, **fields):
    return build(family, **DECODER | DECODERS.get(family, {}) | fields)


def bart():
    halves = {"layers": 2, "attention_heads": 4, "ffn_dim": 32}
    sizes = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in halves.items()}
    return build("bart", transformers.AutoModelForSeq2SeqLM, vocab_size=97, d_model=64, init_std=0.15, **sizes)


def modernbert():
    tokens = TOKENS | {"cls_token_id": 1, "sep_token_id": 2}
    return build("modernbert", transformers.AutoModel, **SIZES, **tokens, local_attention=4, initializer_range=0.5)


def under(implementation, model):
    model.set_attn_implementation(implementation)
    assert model.config._attn_implementation == implementation
    return model


def batch(*rows, device="cpu"):
    """Each row is a string, with x for a token and a dot for padding."""
    mask = torch.tensor([[place == "x" for place in row] for row in rows]).long()
    ids = torch.randint(3, 97, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def generated(model, inputs, tokens=5, **options):
    """The tokens, and the logits of each step."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True} | options
    result = model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, **options)
    return result.sequences, torch.stack(result.logits, 1)
