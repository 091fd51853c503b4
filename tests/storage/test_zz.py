import json

from tests.storage.test_durability import *


def test_write(start, new_place):
    place = filled(start, new_place())
    rows, objects = back_up(place)
    kind = "sqlite" if "data_dir" in place.options else "postgresql"
    d = json.loads(VERSION_1.read_text()) if VERSION_1.exists() else {}
    d[kind] = {
        "rows": [
            l
            for l in rows.splitlines()
            if l and not l.startswith(("--", "\\restrict", "\\unrestrict"))
        ],
        "objects": objects,
    }
    VERSION_1.write_text(json.dumps(d, indent=1) + "\n")
