import pytest

from foredraft.engine.backend import Feed
from foredraft.engine.prefix_cache import MAX_ENTRIES, PrefixCache, shared_length
from tests.engine.toy import TOKEN_BYTES, ToyBackend, ToyDrafter, finish, plain, toy_loop


def prefixes_of(tokens=100, backend=None):
    return PrefixCache(backend or ToyBackend(), tokens * TOKEN_BYTES)


def store(prefixes, tokens, salt=""):
    prefixes.backend.forward([Feed(cache := prefixes.backend.open(), tokens)])
    prefixes.store(tokens, cache, salt)
    prefixes.backend.close(cache)


def found(prefixes, tokens, salt=""):
    cache = prefixes.find(tokens, salt)
    prefixes.backend.close(cache)
    return cache.tokens if cache else []


def test_the_longest_shared_prefix_is_found_under_the_same_salt():
    prefixes = prefixes_of()
    store(prefixes, [1, 2, 3, 4])
    store(prefixes, [1, 2, 5])
    store(prefixes, [1, 2, 3, 9], "secret")
    assert [found(prefixes, tokens) for tokens in ([1, 2, 3, 9], [1, 2, 5, 6], [2], [])] == [
        [1, 2, 3],
        [1, 2, 5],
        [],
        [],
    ]
    assert found(prefixes, [1, 2, 3, 9], "secret") == [1, 2, 3, 9] and not found(prefixes, [1, 2], "other")


def test_an_entry_replaces_its_own_prefixes():
    prefixes = prefixes_of()
    for tokens in ([1, 2], [1, 2, 3], [1]):
        store(prefixes, tokens)
    assert (prefixes.size, len(prefixes.backend.live)) == (3 * TOKEN_BYTES, 1)


@pytest.mark.parametrize("use", [found, store])
def test_the_least_recently_used_goes_first(use):
    prefixes = prefixes_of(6)
    store(prefixes, [1] * 3)
    store(prefixes, [2] * 3)
    use(prefixes, [1] * 3)
    store(prefixes, [3] * 3)
    assert [len(found(prefixes, [token] * 3)) for token in (1, 2, 3)] == [3, 0, 3]


def test_a_start_that_all_share_does_not_keep_the_oldest_alive():
    prefixes = prefixes_of(6)
    store(prefixes, [0, 1, 1])
    store(prefixes, [0, 2, 2])
    found(prefixes, [0, 3, 3])
    store(prefixes, [0, 3, 3])
    assert found(prefixes, [0, 2, 2]) == [0, 2, 2]


def test_of_a_sequence_too_long_to_hold_the_start_is_kept():
    store(prefixes := prefixes_of(16), [1] * 50)
    assert 12 <= len(found(prefixes, [1] * 50)) <= 16


@pytest.mark.parametrize("trouble", ["reserves too much", "holds nothing", "out of memory"])
def test_a_fork_that_is_of_no_use_evicts_nothing(trouble):
    class Awkward(ToyBackend):
        def fork(self, cache, length):
            if length > 2 and trouble == "out of memory":
                raise MemoryError
            return super().fork(cache, 0 if length > 2 and trouble == "holds nothing" else length)

        def cache_bytes(self, cache):
            size, reserved = super().cache_bytes(cache)
            return size, 10**6 if cache.length > 2 and trouble == "reserves too much" else reserved

    store(prefixes := prefixes_of(backend=Awkward()), [1, 2])
    store(prefixes, [1, 2, 3])
    assert found(prefixes, [1, 2]) == [1, 2] and len(prefixes.backend.live) == 1


def test_entries_are_bounded_in_number_and_all_closed():
    prefixes = prefixes_of(10**6)
    for salt in range(MAX_ENTRIES + 5):
        store(prefixes, [1], str(salt))
    assert len(prefixes.backend.live) == MAX_ENTRIES
    prefixes.clear()
    assert (prefixes.size, prefixes.backend.live) == (0, set())


def test_a_second_turn_prefills_only_what_is_new():
    prefixes = prefixes_of()
    loop = toy_loop(ToyDrafter(0.7), backend=prefixes.backend, prefixes=prefixes)
    prompt = [*finish(loop, [1, 2, 3])[0].tokens, 4, 5]
    loop.backend.rows.clear()
    (second,) = finish(loop, prompt)
    assert (second.counters.prefix_hits, loop.backend.rows[0], second.new_tokens) == (22, 3, plain(prompt, 20))


def test_a_request_with_a_source_neither_reads_nor_writes_it():
    store(prefixes := prefixes_of(), [1, 2])
    (request,) = finish(toy_loop(backend=prefixes.backend, prefixes=prefixes), [1, 2, 3], source=[9])
    assert (request.counters.prefix_hits, prefixes.size) == (0, 2 * TOKEN_BYTES)


def test_shared_length():
    assert [shared_length([1, 2, 3], other) for other in ([], [2], (1, 2), [1, 9, 3], [1, 2, 3, 4])] == [0, 0, 2, 1, 3]


def test_a_prefix_cache_that_is_dropped_gives_its_memory_back():
    store(prefixes := prefixes_of(backend=(backend := ToyBackend())), [1, 2])
    assert backend.live
    del prefixes
    assert not backend.live
