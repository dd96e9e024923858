"""Rewrites the reference at the end of docs/config.md from the schema."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from nemo_rl.config.schema import Config, Section

PAGE = Path(__file__).resolve().parents[1] / "docs/config.md"
MARK = "<!-- tools/config_reference.py writes the rest. -->\n"


def rows(section: Section, prefix: str = "") -> Iterator[str]:
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, Section):
            yield from rows(value, f"{prefix}{name}.")
            continue
        kinds = [field.annotation, *get_args(field.annotation)]
        choices = [f"`{choice}`" for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        meaning = f"{field.description}{f' One of {", ".join(choices)}.' if choices else ''}"
        yield f"| `{prefix}{name}` | `{value if isinstance(value, str) else json.dumps(value)}` | {meaning} |\n"


def page() -> str:
    text = PAGE.read_text().partition(MARK)[0] + MARK
    for name, section in Config():
        text += f"\n## {name}\n\n| Key | Default | Meaning |\n|---|---|---|\n{''.join(rows(section))}"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
