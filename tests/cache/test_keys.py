from chiasm.cache.keys import source_key, unit_key
from chiasm.runtime.digest import digest
from chiasm.wire.types import UnitShape

PIXELS = memoryview(bytes(range(48)))


def test_fields_cannot_run_into_each_other():
    assert len({digest("ab", "c"), digest("a", "bc"), digest("abc"), digest("abc", "")}) == 4


def test_every_input_changes_a_unit_key():
    shape = UnitShape(1, 2, 8, 1)
    keys = [
        unit_key("f", "", shape, PIXELS),
        unit_key("g", "", shape, PIXELS),
        unit_key("f", "salt", shape, PIXELS),
        unit_key("f", "", UnitShape(1, 8, 2, 1), PIXELS),
        unit_key("f", "", UnitShape(2, 1, 8, 1), PIXELS),
        unit_key("f", "", UnitShape(1, 2, 8, 2), PIXELS),
        unit_key("f", "", shape, memoryview(bytes(PIXELS[:-1]) + b"\0")),
    ]
    assert len(set(keys)) == len(keys)


def test_every_input_changes_a_source_key():
    base = ["f", "s", "o", b"x"]
    changed = [source_key(*base[:i], base[i] * 2, *base[i + 1 :]) for i in range(len(base))]
    assert len({source_key(*base), *changed}) == len(base) + 1
