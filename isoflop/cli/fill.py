"""isoflop fill"""

import json

from isoflop.cli import terminal
from isoflop.data.line_output import as_line
from isoflop.workflows.load import load


def run(checkpoint: str, texts: list[str], top_k: int, as_json: bool) -> None:
    model = load(checkpoint)
    for text in texts:
        masks = model.fill_each(text, top_k=top_k)
        if as_json:
            print(as_line({"text": text, "masks": [[c._asdict() for c in one] for one in masks]}))
            continue
        for number, candidates in enumerate(masks, start=1):
            terminal.print_table(
                text if len(masks) == 1 else f"{text} (mask {number})",
                ("token", "probability"),
                [(json.dumps(token, ensure_ascii=False), f"{p:.4f}") for token, p in candidates],
            )
