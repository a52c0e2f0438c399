"""Objects as YAML that Kubernetes reads back unchanged."""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING

from jobs.k8s.objects import Object
from readers.errors import require

if TYPE_CHECKING:
    from yaml import SafeDumper, ScalarNode

# PyYAML leaves 1e-3, 0o7 and y bare, and Kubernetes' parser reads those as numbers and a boolean.
_SAFE_BARE = re.compile(r"([A-Za-z/]|--[a-z])[\w./-]+", re.ASCII)


def to_yaml(objects: list[Object]) -> str:
    yaml = require("yaml", "k8s")

    def represent(dumper: SafeDumper, text: str) -> ScalarNode:
        quote = "'" if text.isprintable() else '"'
        style = None if _SAFE_BARE.fullmatch(text) else quote
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)

    dumper: type[SafeDumper] = type("Dumper", (yaml.SafeDumper,), {})
    dumper.add_representer(str, represent)
    return yaml.dump_all(objects, Dumper=dumper, sort_keys=False, width=sys.maxsize)
