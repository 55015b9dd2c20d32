"""Pages, and requests that run together."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import supple
from supple.llm import engine
from supple.llm.pages import PAGE, Page, Pool, Table
from supple.llm.program import Layout
from tests.llm.models import VOCABULARY, anew, compiled, expected_tokens, prompt


@pytest.fixture
def fresh():
    generator, model = compiled("llama")
    return anew(generator), model


def new_tokens(model, tokens, new, **options):
    return expected_tokens(model, tokens, new, **options)[0, tokens.shape[1] :].tolist()


def test_a_chat_computes_only_what_is_new(fresh, steps):
    generator, model = fresh
    history = generator.generate(prompt(1, 20, seed=1), 5)
    longer = torch.cat([history, prompt(1, 6)], 1)
    edited = torch.cat([longer[:, :10], longer[:, 10:] % (VOCABULARY - 1) + 1], 1)
    for tokens, computed in ((longer, 7), (longer, 1), (edited, 21), (edited[:, :4], 1)):
        steps.clear()
        assert torch.equal(generator.generate(tokens, 3), expected_tokens(model, tokens, 3))
        assert steps == [(1, computed), (1, 1), (1, 1)]


def test_rows_share_the_pages_of_their_common_prefix(fresh, steps):
    generator, model = fresh
    tokens = torch.cat([prompt(1, 2 * PAGE).expand(4, -1), torch.arange(1, 13).view(4, 3)], 1)
    stream = generator.stream(tokens, 4)
    first = next(stream)
    assert steps == [(1, 2 * PAGE + 3), (3, 3)] and generator._engine.pool.held == 2 + 4
    assert [first, *stream] == expected_tokens(model, tokens, 4)[:, -4:].T.tolist()
    assert generator._engine.pool.held == 0


def test_requests_join_and_leave_between_steps_and_long_prompts_come_in_pieces(fresh, steps):
    generator, model = fresh
    generator._engine.traits = replace(generator._engine.traits, longest_piece=8)
    short, long = prompt(1, 3, seed=3), prompt(1, 20, seed=4)
    first = generator.stream(short, 7)
    begun = [next(first), next(first)]
    assert list(generator.stream(long, 5)) == new_tokens(model, long, 5)
    assert begun + list(first) == new_tokens(model, short, 7)
    joining = [(1, 8), (1, 1), (1, 8), (1, 1), (1, 4), (1, 1)]
    assert steps == [(1, 3), (1, 1), *joining, (2, 1), (2, 1), (1, 1), (1, 1)]
    assert_close(generator.logits(long), model(long).logits, rtol=1e-4, atol=1e-4)


def test_requests_wait_for_pages(steps):
    generator, model = compiled("llama")
    generator, prompts = anew(generator, cache_tokens=5 * PAGE), [prompt(1, 20, seed=seed) for seed in range(5)]
    streams = [generator.stream(tokens, 10) for tokens in prompts]
    assert list(map(list, streams[::-1])) == [new_tokens(model, tokens, 10) for tokens in prompts[::-1]]
    assert max(rows for rows, _ in steps) == 2
    with pytest.raises(supple.SuppleError, match="needs a cache of 176 tokens, and there is room for 80"):
        generator.stream(prompts[0], 10, num_beams=4)


def test_an_abandoned_stream_frees_its_pages(fresh, steps):
    generator, model = fresh
    tokens = prompt(1, 20)
    for abandon in (lambda stream: None, next, lambda stream: (next(stream), stream.close())):
        abandon(generator.stream(tokens, 50))
        assert generator._engine.pool.held == 0
    steps.clear()
    assert list(generator.stream(tokens, 9)) == new_tokens(model, tokens, 9) and {rows for rows, _ in steps} == {1}


def test_threads_share_a_generator_and_its_steps(fresh, steps):
    generator, model = fresh
    prompts, all_open = [prompt(1, 4 + 5 * seed, seed=seed % 2) for seed in range(4)], threading.Barrier(4)

    def run(tokens):
        stream = generator.stream(tokens, 20)
        all_open.wait()
        return list(stream)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, prompts * 3)) == [new_tokens(model, tokens, 20) for tokens in prompts] * 3
    assert (4, 1) in steps


def test_an_interruption_loses_nothing_of_other_requests(fresh, monkeypatch):
    generator, model = fresh
    tokens = prompt(1, 9)
    plain, beams = generator.stream(tokens, 12), generator.stream(tokens, 12, num_beams=3)
    begun = [next(plain) for _ in range(5)]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "run_step", interrupt)
        generator.generate(prompt(1, 4), 3)
    assert begun + list(plain) == new_tokens(model, tokens, 12)
    assert list(beams) == new_tokens(model, tokens, 12, num_beams=3)
    assert generator._engine.pool.held == 0


def test_no_row_reads_a_slot_that_is_not_its_own(fresh):
    generator, model = fresh
    for cache in generator._engine.pool.caches.arrays:
        cache[:, 1 : 20 * PAGE] = np.nan
    mask, tokens = torch.arange(70) >= torch.tensor([[0], [68]]), prompt(2, 70)
    assert torch.equal(generator.generate(tokens, 6, attention_mask=mask), expected_tokens(model, tokens, 6, mask))


def test_tables_keep_their_tokens_through_any_sharing():
    """A slot holds a hash of all tokens up to its own, as a key does."""
    pool, root, random = Pool([Layout((1, 1), "int64")], 6 * 7, 8), Page(), np.random.default_rng(0)
    (cache,), rows = pool.caches.arrays, []

    def keys(tokens):
        return [hash(tuple(tokens[: end + 1])) for end in range(len(tokens))]

    for _ in range(1500):
        action = random.choice(["open", "grow", "fork", "release"], p=[0.2, 0.5, 0.1, 0.2])
        table, tokens = rows[at := random.integers(len(rows))] if rows else (None, [])
        if action == "open" and len(rows) < 6:
            tokens = (random.random(random.integers(60)) < 0.03).tolist()
            (table := Table(pool, root)).start_with(tokens)
            rows.append((table, tokens[: table.length]))
        elif action == "grow" and table and len(tokens) < 70:
            tokens += (random.random(random.integers(1, 25)) < 0.03).tolist()
            cache[0, table.make_room(len(tokens))[table.length :], 0] = keys(tokens)[table.length :]
            table.advance(tokens, len(tokens))
        elif action == "fork" and table and len(rows) < 6:
            rows.append((table.fork(), list(tokens)))
        elif action == "release" and table:
            rows.pop(at)[0].release()
        for table, tokens in rows:
            assert cache[0, table.slots[: table.length], 0].tolist() == keys(tokens)
    for table, _ in rows:
        table.release()
    assert pool.held == 0 and root.children


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_memory_follows_the_tokens_held():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20

    before, pool = resident(), Pool([Layout((4, 64), "float32")] * 16, 4096, 4)
    kept, large = Table(pool), Table(pool)
    for cache in pool.caches.arrays:
        cache[:, kept.make_room(5)] = 1
    assert resident() - before < 8
    slots = large.make_room(4096)
    for cache in pool.caches.arrays:
        cache[:, slots] = 2
    assert resident() - before >= 60
    large.release()
    pool.trim()
    assert resident() - before < 8 and all((cache[:, kept.slots[:5]] == 1).all() for cache in pool.caches.arrays)
