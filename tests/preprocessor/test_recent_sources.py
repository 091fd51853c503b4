import gc
import sys

from chiasm.cache.store import SourceEntry
from chiasm.preprocessor.stages.recent_sources import RecentSources
from chiasm.wire.types import Layout, UnitShape


def entry(num_units):
    layout = Layout(("",) * (num_units + 1), (UnitShape(1, 1, 1, 1),) * num_units)
    return SourceEntry(layout, (b"key",) * num_units)


def test_the_entries_used_longest_ago_make_room_for_more_units():
    recent, keys = RecentSources(max_units=6), [b"a", b"b", b"c", b"d"]
    for key in (b"a", b"b", b"c", b"c"):
        recent.put(key, entry(2))
    assert recent.get([b"a"]) == {b"a": entry(2)}
    recent.put(b"d", entry(3))
    assert list(recent.get(keys)) == [b"a", b"d"]


def test_an_entry_larger_than_the_bound_is_left_out_and_evicts_nothing():
    recent = RecentSources(max_units=2)
    recent.put(b"a", entry(2))
    recent.put(b"b", entry(3))
    assert recent.get([b"a", b"b"]) == {b"a": entry(2)}


def test_entries_are_not_kept_as_python_objects():
    recent, count = RecentSources(), 5000
    gc.collect()
    before = sys.getallocatedblocks()
    for number in range(count):
        recent.put(number.to_bytes(32), entry(1))
    gc.collect()
    assert sys.getallocatedblocks() - before < count / 5
    assert recent.get([bytes(32)]) == {bytes(32): entry(1)}
