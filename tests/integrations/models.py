"""Small transformers models with random weights, and batches for them."""

import copy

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


def t5(**fields):
    sizes = {"vocab_size": 97, "d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 4, "num_layers": 1}
    model = build("t5", transformers.AutoModelForSeq2SeqLM, **sizes | fields, decoder_start_token_id=0)
    for name, weight in model.named_parameters():
        if "relative_attention_bias" in name:
            weight.detach().normal_()
    return model


def with_images(family, tokens=11, **text):
    """A model, and two rows with an image of 4 tokens each. The second row is padded."""
    text = DECODER | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]} | text
    fields = {"vision_config": SIZES | {"num_hidden_layers": 1, "image_size": 4, "patch_size": 2}, "text_config": text}
    inputs = batch("x" * tokens, ".." + "x" * (tokens - 2))
    inputs["input_ids"][0, 3:7] = inputs["input_ids"][1, -5:-1] = 2
    types = inputs["input_ids"] == 2
    if family == "paligemma":  # the prefix is two-way, and has type 0
        text["model_type"], fields["projection_dim"], fields["hidden_size"] = "gemma", 64, 64
        del text["sliding_window"], text["layer_types"]
        fields["vision_config"] |= {"model_type": "siglip_vision_model", "vision_use_head": False}
        types = (torch.arange(tokens) >= torch.tensor([[8], [tokens - 1]])).long()
    else:
        fields["mm_tokens_per_image"] = 4
    model = build(family, transformers.AutoModelForImageTextToText, **fields, image_token_index=2)
    if family == "gemma3":
        model.model.multi_modal_projector.mm_input_projection_weight.detach().normal_()
    return model, inputs | {"token_type_ids": types.long(), "pixel_values": torch.randn(2, 3, 4, 4)}


def eager_twin(model):
    """For a model whose parts keep configs of their own, which `set_attn_implementation` does not reach."""
    twin = type(model)._from_config(copy.deepcopy(model.config), attn_implementation="eager")
    twin.to(model.device, model.dtype).load_state_dict(model.state_dict())
    return twin.eval()


def under(implementation, model):
    model.set_attn_implementation(implementation)
    assert model.config._attn_implementation == implementation
    return model


def batch(*rows, device="cpu"):
    """Each row is a string, with x for a token and a dot for padding."""
    mask = torch.tensor([[place == "x" for place in row] for row in rows]).long()
    ids = torch.randint(3, 97, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def batched(model, prompts, tokens=4, page_size=4, **options):
    """`generate_batch`'s result for each prompt. Its batches of 12 tokens cut longer prompts into chunks."""
    names = transformers.ContinuousBatchingConfig.__dataclass_fields__
    options = {"num_blocks": 64, "max_batch_tokens": 12, "max_requests_per_batch": 3} | options
    options["page_size" if "page_size" in names else "block_size"] = page_size
    config = transformers.ContinuousBatchingConfig(**options, return_logprobs=True)
    generation = transformers.GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1)
    results = list(model.generate_batch(prompts, generation, config, progress_bar=False).values())
    assert [result.error for result in results] == [None] * len(prompts)
    return results


def prompts_of(*lengths, shared):
    """The first and the last start with the same `shared` tokens."""
    ids = batch(*["x" * max(lengths)] * len(lengths))["input_ids"]
    ids[-1, :shared] = ids[0, :shared]
    return [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)]


def log_probabilities(model, result):
    """Of the whole vocabulary, before each token of one of `batched`'s results, from one pass with no cache."""
    ids = torch.tensor([result.prompt_ids + result.generated_tokens[:-1]], device=model.device)
    return model(ids, use_cache=False).logits[0, len(result.prompt_ids) - 1 :].float().log_softmax(-1)


def generated(model, inputs, tokens=5, **options):
    """The tokens, and the logits of each step."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True} | options
    result = model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, **options)
    return result.sequences, torch.stack(result.logits, 1)
