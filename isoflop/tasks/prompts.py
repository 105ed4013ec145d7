"""What `isoflop infer` reads: lines of text, or JSON Lines."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from isoflop.data.dataset import Example
from isoflop.errors import UserError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# The results go under these keys, beside the record's own.
_RESULT_KEYS = ("prediction", "log_probability", "tokens_cut", "cut_off", "target_tokens")


@dataclasses.dataclass(frozen=True)
class Prompt:
    """One input.

    Attributes:
        record: what the output repeats.
        texts: one text, or as many as the model's task has.
        place: its file and line.
        example: what it was made of, if it comes from a task.
    """

    record: dict[str, Any]
    texts: str | tuple[str, ...]
    targets: str | None
    place: str
    example: Example | None = None

    def refuse(self, complaint: str) -> UserError:
        return UserError(f"{self.place}: {complaint}")

    def require_texts(self, least: int, most: float, wanted: str) -> tuple[str, ...]:
        """Returns the texts as a tuple. If their number is wrong, says what is `wanted`."""
        texts = (self.texts,) if isinstance(self.texts, str) else self.texts
        if not least <= len(texts) <= most:
            raise self.refuse(f"this model takes {wanted}.")
        return texts


def read_prompts(
    lines: Iterable[tuple[int, str]], name: str, input_format: str | None = None
) -> Iterator[Prompt]:
    """Without a format, the file's name decides, or else whether the first line looks like JSON.

    A blank line of text is an input too, so that output line n always answers line n.
    """
    if name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES):
        input_format = input_format or "jsonl"
    for number, line in lines:
        input_format = input_format or ("jsonl" if re.match(r"\s*\{\s*[\"']", line) else "lines")
        if input_format == "lines":
            yield Prompt({"inputs": line}, line, None, f"{name}:{number}")
        elif line.strip():
            yield _from_json(line, f"{name}:{number}")


def _as_object(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _from_json(line: str, place: str) -> Prompt:
    if (record := _as_object(line)) is None:
        raise UserError(
            f"{place} is not a JSON object. If these are lines of text, pass --input_format=lines."
        )
    if taken := [key for key in _RESULT_KEYS if key in record]:
        raise UserError(f'{place} has "{taken[0]}" already, and it would be lost. Rename it.')
    fields = {key.strip().lower(): value for key, value in record.items()}
    texts = next((fields[key] for key in ("inputs", "input", "text") if key in fields), None)
    targets = next((fields[key] for key in ("targets", "target") if key in fields), None)
    if isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts):
        texts = tuple(map(_encodable, texts))
    elif isinstance(texts, str):
        texts = _encodable(texts)
    else:
        raise UserError(f'{place} needs "inputs" or "text", with a string or a list of strings.')
    return Prompt(record, texts, _encodable(targets) if isinstance(targets, str) else None, place)


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
