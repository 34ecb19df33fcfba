"""What one request holds must not reach another."""

from dataclasses import replace

import torch

from tests.support.call import prepare
from tests.support.check import assert_same_bits
from tests.support.requests import draw_requests


def verify_isolation(case, device, spoiled, name, value):
    """Fills one tensor of one request with `value`. No bit may change in the others, nor in the next call."""
    requests = draw_requests(case, device)
    clean = prepare(case, device, requests)
    want = clean.rows_of(clean.run())

    before, request, after = requests[:spoiled], requests[spoiled], requests[spoiled + 1 :]
    request = replace(request, **{name: torch.full_like(getattr(request, name), value)})
    dirty = prepare(case, device, [*before, request, *after])
    got = dirty.rows_of(dirty.run())
    kept = torch.tensor([each is not request for each in dirty.requests for _ in range(len(each.q))])
    assert_same_bits(replace(clean, requests=before + after), *([part[kept] for part in rows] for rows in (got, want)))

    clean.arguments["out"].zero_()
    assert_same_bits(clean, clean.rows_of(clean.run()), want)
