"""Reads the YAML or JSON files that operators write, with errors that say how to fix them."""

import re
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

Shape = TypeVar("Shape", bound=BaseModel)

# Replacements for pydantic's messages, which do not say how to fix the file.
ADVICE = {
    "string_type": "it must be text; put it in quotes",
    "string_pattern_mismatch": "it must be printable ASCII, and a name at most 63 characters",
    "model_type": "it must hold fields, as `name: value`",
}
# What editors and chat windows put in a file, and nobody sees.
SLIPS = {
    rb"^ *\t": "is indented with a tab, where YAML takes only spaces",
    "\N{NO-BREAK SPACE}".encode(): "has a non-breaking space; type a plain one",
    rb"^(\xef\xbb\xbf)?```": "is a code fence; take it out",
}


class _Loader(yaml.CSafeLoader):
    """Refuses duplicate fields. It builds on libyaml, which also reads JSON indented with tabs."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        if len({str(key.value) for key, _ in node.value}) < len(node.value):
            raise ValueError(f"the entry at line {node.start_mark.line + 1} has a field twice")
        return super().construct_mapping(node, deep)


def parse_yaml(file: bytes, shape: type[Shape]) -> Shape:
    """Raises ValueError, whose message quotes no value, since one may be a key."""
    try:
        return shape.model_validate(yaml.load(file, _Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"line {line} is not YAML or JSON ({error.context or error.problem})"
    except yaml.YAMLError:
        raise ValueError("it is not UTF-8 text") from None
    except ValidationError as error:
        first = error.errors()[0]
        whole = f"the file, which needs `{next(iter(shape.model_fields))}:`"
        place = ".".join(map(str, first["loc"])) or whole
        problem = f"{place}: {ADVICE.get(first['type'], first['msg'])}"
    for pattern, advice in SLIPS.items():
        if found := re.search(pattern, file, re.MULTILINE):
            line = file.count(b"\n", 0, found.start()) + 1
            problem += f"; line {line} {advice}"
    raise ValueError(problem)
