import json

import pytest

from jitattn.aot import build_list
from jitattn.core.dtypes import FP8
from jitattn.core.errors import InputError
from tests.aot.test_mistral_params import PARAMS, VISION

LLAMA = {"model_type": "llama", "hidden_size": 1024, "num_attention_heads": 8, "dtype": "bfloat16"}
SCHEME = {"kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False}}
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
BOTH = ["bfloat16", FP8]


@pytest.fixture
def caches(tmp_path):
    def caches(files, **options):
        for name, document in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(document))
        entries, unserved = build_list.needs_of([str(tmp_path)], {"arch": "sm_90a", **options})
        return [entry.kv_dtype for entry in entries] + [each.reason for each in unserved]

    return caches


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"config": LLAMA | {"quantization_config": SCHEME}}, BOTH),
        ({"config": LLAMA | {"compression_config": SCHEME}}, BOTH),
        ({"config": LLAMA | {"quantization_config": {"kv_cache_quant_algo": "fp8"}}}, BOTH),
        ({"config": LLAMA | {"quantization_config": MODELOPT}}, BOTH),
        ({"config": LLAMA, "hf_quant_config": MODELOPT}, BOTH),
        ({"params": PARAMS | {"quantization": SCHEME, "vision_encoder": VISION}}, ["bfloat16", *BOTH]),
        ({"config": LLAMA | {"quantization_config": {"quant_method": "fp8", "kv_cache_scheme": None}}}, ["bfloat16"]),
    ],
)
def test_spellings(caches, files, expected):
    assert caches(files) == expected


@pytest.mark.parametrize("scheme", [{"type": "float", "num_bits": 4}, {"type": "int", "num_bits": 8}, "NVFP4"])
def test_another_cache_has_no_kernel_until_the_option_overrides_it(caches, scheme):
    files = {"config": LLAMA | {"quantization_config": {"kv_cache_scheme": scheme}}}
    built, reason = caches(files)
    assert (built, "not as fp8" in reason) == ("bfloat16", True)
    assert caches(files, kv_dtype="auto") == ["bfloat16"]
    assert caches(files, kv_dtype="fp8") == [FP8]


def test_a_misspelt_key_is_named(caches):
    with pytest.raises(InputError, match="Did you mean 'kv_cache_scheme'"):
        caches({"config": LLAMA | {"quantization_config": {"kv_cache_schema": SCHEME["kv_cache_scheme"]}}})
