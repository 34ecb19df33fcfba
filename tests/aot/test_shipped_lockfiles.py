import pytest

from jitattn.aot import build_list, locking
from jitattn.aot.layer import Entry, Layer
from jitattn.aot.servers import VLLM_LATENT_PAGE_SIZE
from jitattn.store import lockfile
from tests.store.host import ROOT


@pytest.mark.parametrize("family", ["deepseek", "gemma", "gpt-oss", "llama", "qwen"])
def test_is_current(family):
    """If not, run `python -m tools.refresh_lockfiles`."""
    lock = lockfile.read(ROOT / "lockfiles" / f"{family}.lock")
    assert set(locking.entries_of(lock)) == set(build_list.read([str(ROOT / "lockfiles" / f"{family}.toml")], {}))
    assert len(locking.current_recipes(lock)) == len(lock.pins)


@pytest.mark.parametrize(
    ("family", "layer", "kv_dtype", "page_size"),
    [
        *(
            ("deepseek", Layer(heads, 1, 576, 512).but(qv=True), kv_dtype, VLLM_LATENT_PAGE_SIZE)
            for heads in (16, 128)
            for kv_dtype in ("bfloat16", "float8_e4m3fn")
        ),
        ("gemma", Layer(32, 4, 512, 512), "bfloat16", 32),
    ],
)
def test_has_the_kernels_for_the_larger_pages_of_vllm(family, layer, kv_dtype, page_size):
    entry = Entry(layer, ("sm_90a",), "bfloat16", kv_dtype, (page_size,))
    pinned = locking.current_recipes(lockfile.read(ROOT / "lockfiles" / f"{family}.lock"))
    assert set(build_list.recipes([entry])) <= set(pinned)
