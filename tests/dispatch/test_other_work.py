"""Work other than attention is also prepared once for each set of layouts."""

from unittest import mock

import pytest
import torch

import jitattn
from jitattn.api.project import project
from jitattn.api.rotate import Rotation, rotate_and_scatter
from jitattn.api.scatter import quantised, scatter
from jitattn.dispatch import lookup

CALLS = {
    "scatter": lambda x: scatter(x, torch.zeros_like(x), slots=torch.arange(len(x))),
    "rotate": lambda x: rotate_and_scatter(Rotation(x[:, 0], x[:, 1], False), *[x] * 6, torch.arange(len(x))),
    "quantised": quantised,
    "project": lambda x: project(x, torch.nn.Parameter(x.new_ones(2, 8, 8), requires_grad=False), torch.empty_like(x)),
    "merge": lambda x: jitattn.merge_state(x, x[..., 0].float(), x, x[..., 0].float()),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_is_not_prepared_again(name, monkeypatch):
    monkeypatch.setattr(lookup, "prepare", prepare := mock.Mock(wraps=lookup.prepare))
    for tokens in (3, 3, 4, 3, 4):
        CALLS[name](torch.ones(tokens, 2, 8, dtype=torch.bfloat16))
    assert prepare.call_count == 2
