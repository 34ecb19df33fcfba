"""Small vision towers, and the tokenizer and processors that a server needs beside them."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers
from PIL import Image

TOWER_HEADS = {"gemma3": 72, "gemma4": 64, "qwen2_5_vl": 80}  # their sizes
FAMILIES = tuple(TOWER_HEADS)
_NAMED = ("pad", "bos", "eos", "unk", "boi", "eoi", "image", "audio", "boa", "eoa")
SPECIAL = (*(f"<{name}>" for name in _NAMED), "<|video|>", "\n", "\n\n", "\n\n\n", "\n\n\n\n")
_IDS = {name: index for index, name in enumerate(_NAMED)}
_VIDEO = SPECIAL.index("<|video|>")
# What stands for an image in a prompt.
MARKS = {"gemma3": [_IDS["boi"]], "gemma4": [_IDS["image"]], "qwen2_5_vl": [_IDS["boi"], _IDS["image"], _IDS["eoi"]]}
# SGLang looks for the published spellings.
_SPELLINGS = {
    "gemma3": {"<boi>": "<start_of_image>", "<eoi>": "<end_of_image>", "<image>": "<image_soft_token>"},
    "gemma4": {"<boi>": "<|image>", "<eoi>": "<image|>", "<image>": "<|image|>", "<audio>": "<|audio|>"},
    "qwen2_5_vl": {"<boi>": "<|vision_start|>", "<eoi>": "<|vision_end|>", "<image>": "<|image_pad|>"},
}
_SPELLINGS["qwen2_5_vl"]["<|video|>"] = "<|video_pad|>"
# Some releases of transformers save Gemma 3's tower under names that vLLM does not know.
GEMMA3_NAMES = {r"vision_tower\.(vision_model\.)?": "vision_tower.vision_model."}


def _side(shrink: int) -> int:
    """Of one of Gemma 3's images, in tokens."""
    return 16 if shrink == 1 else 4


def _gemma4_tokens(shrink: int) -> int:
    return 280 if shrink == 1 else 70


def config_fields(family: str, text: dict[str, Any], shrink: int) -> dict[str, Any]:
    width = TOWER_HEADS[family]
    tower = {"hidden_size": width, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    marks = ("boi", "eoi", "image")
    if family == "gemma3":
        tower |= {"image_size": 4 * _side(shrink), "patch_size": 4, "vision_use_head": False}
        more = {f"{name}_token_index": _IDS[name] for name in marks} | {"mm_tokens_per_image": _side(shrink) ** 2}
    elif family == "qwen2_5_vl":  # its first layer attends within windows, each a sequence of its own
        tower = {"hidden_size": 2 * width, "intermediate_size": 64, "depth": 2, "num_heads": 2, "window_size": 56}
        tower |= {"fullatt_block_indexes": [1], "out_hidden_size": text["hidden_size"], "initializer_range": 0.1}
        more = {"vision_start_token_id": _IDS["boi"], "vision_end_token_id": _IDS["eoi"]}
        more |= {"image_token_id": _IDS["image"], "video_token_id": _VIDEO}
    else:
        tower |= {"num_key_value_heads": 1, "default_output_length": _gemma4_tokens(shrink), "initializer_range": 0.15}
        more = {f"{name}_token_id": _IDS[name] for name in (*marks, "audio", "boa")}
        more |= {"eoa_token_index": _IDS["eoa"], "video_token_id": _VIDEO}
    return {"text_config": text, "vision_config": tower, **more}


def save_processor(family: str, folder: Path, vocabulary: int, shrink: int) -> None:
    special = [_SPELLINGS.get(family, {}).get(word, word) for word in SPECIAL]
    words = [*special, *(f"w{index}" for index in range(len(SPECIAL), vocabulary))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    # SGLang decodes a prompt, looks for an image's tokens with no space between them, and encodes it again.
    core.decoder = tokenizers.decoders.Replace("w", " w")
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(special)
    usual, extra = ({f"{name}_token": special[_IDS[name]] for name in names} for names in (_NAMED[:4], _NAMED[4:]))
    saved = tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **usual, extra_special_tokens=extra)
    if family == "gemma3":
        size = dict.fromkeys(("height", "width"), 4 * _side(shrink))
        pixels = transformers.Gemma3ImageProcessor(size=size)
        saved = transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=_side(shrink) ** 2)
    elif family == "gemma4":
        pixels = transformers.Gemma4ImageProcessor(max_soft_tokens=_gemma4_tokens(shrink))
        audio, video = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
        saved = transformers.Gemma4Processor(audio, pixels, tokenizer, video)
    elif family == "qwen2_5_vl":
        size = dict.fromkeys(("shortest_edge", "longest_edge"), (28 * (_side(shrink) + 1)) ** 2)  # some windows are cut
        pixels, video = transformers.Qwen2VLImageProcessor(size=size), transformers.Qwen2VLVideoProcessor()
        saved = transformers.Qwen2_5_VLProcessor(pixels, tokenizer, video)
    saved.save_pretrained(folder)


def picture(seed: int) -> Image.Image:
    """Its patches differ from each other, and it differs from other pictures as a whole."""
    generator = np.random.default_rng(seed)
    pixels = generator.integers(0, 160, (16, 16, 3)) + generator.integers(0, 96, 3)
    return Image.fromarray(pixels.astype(np.uint8)).resize((64, 64), Image.Resampling.NEAREST)


def as_url(seed: int) -> str:
    picture(seed).save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def model_inputs(folder: Path, seeds: tuple[int, ...], tokens: Any) -> dict[str, Any]:
    """For transformers, given the tokens to which the server has expanded a prompt."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    found = processor.image_processor([picture(seed) for seed in seeds], return_tensors="pt")
    types = "token_type_ids" if isinstance(processor, transformers.Gemma3Processor) else "mm_token_type_ids"
    names = "pixel_values", "image_position_ids", "image_grid_thw"
    pixels = {name: found[name].to(tokens.device) for name in names if name in found}
    return pixels | {types: (tokens == _IDS["image"]).long()}
