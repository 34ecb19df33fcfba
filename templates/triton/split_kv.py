# Split-KV: each split's keys, its results in scratch, and their merge.
# ruff: noqa: F821
import triton
import triton.language as tl


@triton.jit
def split_range(start, end, split, splits, min_split_keys):
    """One split's part of a range, in whole blocks. Short ranges leave the last splits empty."""
    blocks = (tl.maximum(end - start, 0) + BLOCK_KEYS - 1) // BLOCK_KEYS
    length = tl.maximum((blocks + splits - 1) // splits, min_split_keys // BLOCK_KEYS) * BLOCK_KEYS
    return start + split * length, tl.minimum(start + (split + 1) * length, end)


@triton.jit
def partial_address(partials, row, split, splits):
    """One split's result for one row: the normalised output, its base-2 maximum and its sum, padded to 16 bytes."""
    return partials + (row * splits + split).to(tl.int64) * (HEAD_DIM_V + 4)


@triton.jit
def store_partials(partial, output, row_max, row_sum, valid):
    store_rows(partial, output, valid, HEAD_DIM_V)
    tl.store(partial + HEAD_DIM_V, row_max, valid)
    tl.store(partial + HEAD_DIM_V + 1, row_sum, valid)


@triton.jit
def merge_partials(partials, row, splits):
    """One row's results over all its keys, always added in the same order."""
    row_max = -INF
    row_sum = 0.0
    output = tl.full([PADDED_DIM_V], 0.0, tl.float32)
    for first_split in range(0, splits, BLOCK_SPLITS):
        split = first_split + tl.arange(0, BLOCK_SPLITS)
        partial = partial_address(partials, row, split, splits)
        split_max = tl.load(partial + HEAD_DIM_V, split < splits, other=-INF)
        split_sum = tl.load(partial + HEAD_DIM_V + 1, split < splits, other=0)
        outputs = load_rows(partial, split < splits, HEAD_DIM_V, PADDED_DIM_V)
        new_max = tl.maximum(row_max, tl.max(split_max))
        safe_max = tl.where(new_max == -INF, 0.0, new_max)
        scales, rescale = split_sum * tl.exp2(split_max - safe_max), tl.exp2(row_max - safe_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(scales)
        output = output * rescale + tl.sum(outputs * scales[:, None], 0)
    return output * tl.where(row_sum == 0, 0.0, 1 / row_sum), row_max, row_sum
