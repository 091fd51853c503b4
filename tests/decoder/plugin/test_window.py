"""The staging window, against a model of prompts that read one unit after another."""

from hypothesis import given
from hypothesis import strategies as st

from chiasm.decoder.plugin.window import MAX_UNITS, Claim, Demand, choose

CAPACITY = 100


def size_of(unit):
    return 10 + unit * 9  # up to the whole capacity


def staged_bytes(claims):
    return sum({claim.name: claim.num_bytes for claim in claims}.values())


def claims_of(request, units):
    return [Claim(str(request), str(unit), size_of(unit)) for unit in units]


@given(
    prompts=st.lists(st.lists(st.integers(0, 10), min_size=1, max_size=12), min_size=1, max_size=6),
    random=st.randoms(),
)
def test_prompts_of_any_size_finish_within_the_capacity(prompts, random):
    """Each step one prompt that has its next unit loads it. Its claim is pinned for a step."""
    unread = [claims_of(*numbered) for numbered in enumerate(prompts)]
    held, loading = [], []
    for _ in range(2 * sum(map(len, prompts))):
        demands = [Demand(claims[:1], claims) for claims in unread if claims]
        held = choose(demands, CAPACITY, held=held, loading=loading, in_engine=())
        assert staged_bytes(held) <= CAPACITY
        assert set(loading) <= set(held)
        able = [claims for claims in unread if claims and claims[0] in held]
        assert able or loading or not demands
        loading = [random.choice(able).pop(0)] if able else []
    assert not any(unread)
    assert choose([], CAPACITY, held=held, loading=[], in_engine=()) == []


def test_staging_ahead_takes_half_and_gives_way_to_a_newcomer():
    long = [Claim("long", f"tile {n}", 10) for n in range(50)]
    demands = [Demand(long[:1], long)]
    held = choose(demands, CAPACITY, held=[], loading=[], in_engine=["tile 1"])
    assert held == [long[0], *long[2:6]]
    large = Claim("new", "large", 80)
    demands.append(Demand([large], [large]))
    assert choose(demands, CAPACITY, held=held, loading=[], in_engine=()) == [
        long[0],
        large,
        long[2],
    ]


def test_small_demands_do_not_pass_a_large_one_that_waits():
    first, large, small = Claim("a", "a", 30), Claim("b", "b", 80), Claim("c", "c", 10)
    demands = [Demand([claim], [claim]) for claim in (first, large, small)]
    assert choose(demands, CAPACITY, held=[], loading=[], in_engine=()) == [first]


def test_tiny_units_are_bounded_by_their_number():
    claims = [Claim(str(n), str(n), 1) for n in range(2 * MAX_UNITS)]
    demands = [Demand([claim], [claim]) for claim in claims]
    assert choose(demands, 10**9, held=[], loading=[], in_engine=()) == claims[:MAX_UNITS]


def test_a_cached_unit_passes_those_that_wait_for_an_encoder():
    *waiting, cached = (Claim(str(n), str(n), 25) for n in range(5))
    demands = [Demand([claim], [claim]) for claim in (*waiting, cached)]
    state = {"held": waiting, "loading": [], "in_engine": ()}
    assert choose(demands, CAPACITY, **state, encoding=waiting) == [cached, *waiting[:3]]
    assert choose(demands, CAPACITY, **state, encoding=()) == waiting
