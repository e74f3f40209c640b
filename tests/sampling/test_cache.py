"""What the cache takes, and how that is sized."""

import random

import numpy as np
import pytest
import torch

from covey import Intervention
from covey.kernels.paging import Fed, lay_out, lay_out_singles
from covey.sampling import engine, sizing
from covey.sampling.cache import PAGE, PagedCache
from tests import tiny


def test_memory_follows_the_tokens_and_not_their_limit(monkeypatch):
    class Ending(Intervention):
        def steer(self, rows):
            for row in rows:
                if row.length == 3:
                    row.finish()

    policy, sizes, prepare = tiny.make_policy(stop_ids=()).intervene(Ending()), [], PagedCache.prepare
    monkeypatch.setattr(PagedCache, "prepare", lambda c: prepare(c) or sizes.extend(len(p.keys) for p in c.layers))

    def most_pages(limit):
        sizes.clear()
        policy.sample(tiny.make_prompts(), tiny.settings(max_new_tokens=limit))
        return max(sizes)

    # One page for each of three prompts and nine rows, the spare one, and room to grow.
    assert most_pages(32_768) == most_pages(256) <= 1.5 * 13


def test_pages_are_reused_and_stop_growing_at_the_limit():
    cache, key = PagedCache(tiny.CPU), torch.zeros(1, 2, 1, 8)
    cache.most_tokens = 10 * PAGE
    for name in "abc":
        cache.add(2 * PAGE, 2 * PAGE, [name])
        cache.extend(cache[name], 7 * PAGE + 1)
        cache.prepare()
        assert len(cache.layer(0, key, key).keys) == 11
        cache.release(name)


def test_layers_keep_their_own_shapes_and_share_pages_where_they_share_keys():
    cache, narrow, wide = (
        PagedCache(tiny.CPU),
        torch.zeros(2, 1, 2, 1, 8).unbind(),
        torch.zeros(2, 1, 1, 1, 32).unbind(),
    )
    for number, pair in enumerate([narrow, wide, narrow]):
        cache.layer(number, *pair)
    cache.add(9 * PAGE, 0, ["a"])
    cache.prepare()

    assert cache.layers[2] is cache.layers[0]
    assert cache.token_bytes == 2 * (2 * 8 + 32) * 4


def test_the_cache_is_sized_from_free_memory_and_the_width_of_a_head(monkeypatch):
    policy, settings = tiny.make_policy("qwen3"), tiny.settings()
    token_bytes = 2 * 2 * 2 * 16 * 4
    monkeypatch.setattr(sizing, "free_bytes", lambda device: 2 * 1000 * token_bytes)
    with engine.open_engine(policy, settings) as running:
        assert running._scheduler.tokens == 1000
    assert sizing.cache_bytes(settings, token_bytes, 2 * 1000 * token_bytes, "cpu", 50, 10) == 1000 * token_bytes
    assert sizing.cache_bytes(settings, token_bytes, 1e9, "cpu", 2, 10) == 2 * 4 * PAGE * token_bytes


@pytest.mark.parametrize("seed", range(5))
def test_single_positions_are_laid_out_as_any_others(seed):
    rng = random.Random(seed)
    prompts = [(rng.randint(1, 4), rng.randint(1, 40)) for _ in range(6)]
    fed = [Fed(1, rng.randint(5, 99), rng.randint(0, 300), slot, 7 * slot) for slot, n in prompts for _ in range(n)]

    assert [part.ravel().tolist() for part in lay_out_singles(*np.array(fed).T[1:])] == list(lay_out(fed))
