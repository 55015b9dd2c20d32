"""The known kinds of fault, through torch.compile with one graph and no fallback."""

import pytest
import torch

from tests.frontends.torch.cases import CASES
from tests.frontends.torch.harness import assert_matches, compiled


@pytest.mark.parametrize("name", CASES)
@pytest.mark.long
def test_case_matches_eager(name):
    # Made twice, because a case may mutate its arguments and its own state.
    (reference, reference_calls), (function, calls) = CASES[name](), CASES[name]()
    candidate, kept = compiled(function), []
    with torch.no_grad():
        for reference_args, args in zip(reference_calls, calls, strict=True):
            kept.append((candidate(*args), reference(*reference_args)))
            assert_matches(*kept[-1])
            assert_matches(args, reference_args)
    for actual, expected in kept:
        assert_matches(actual, expected)
