"""Rows for the heads that answer questions: by choosing, or by pointing at a span."""

from collections.abc import Iterator

import numpy as np

from isoflop.data.rows.examples import UNLABELLED, Fields, HeadRows, joined_columns, padded
from isoflop.data.rows.framing import Framing, Joined

_CHOICES_A_ROW = 8
_LONGEST_QUESTION = 64


def choice_rows(store: Fields, framing: Framing, max_length: int) -> HeadRows:
    """A row holds the text paired with each choice. `choices` numbers them, `labels` marks them.

    Many choices take several rows, each of which has a right one to learn from.
    """
    pairs: list[list[Joined]] = []
    choices, right, example_ids, cuts = [], [], [], []
    fields = store["first"], store["choices"], store["choice_ends"], store["labels"]
    for example, (first, tokens, ends, labels) in enumerate(zip(*fields, strict=True)):
        joined = [framing.fit([first, one], max_length) for one in np.split(tokens, ends[:-1])]
        for group in _groups(len(joined), labels.tolist()):
            pairs.append([joined[choice] for choice in group])
            choices.append(group)
            right.append([choice in labels for choice in group])
            example_ids.append(example)
        cuts.append(max(pair.cut for pair in joined))

    slots, nothing = max(map(len, pairs)), Joined([], 0, 0)
    flat = [pair for row in pairs for pair in row + [nothing] * (slots - len(row))]
    columns = {
        name: column.reshape(len(pairs), slots, *column.shape[1:])
        for name, column in joined_columns(flat, framing, max_length).items()
    }
    columns |= {
        "choice_length": columns["length"],
        "length": columns["length"].sum(axis=1, dtype=np.int32),
        "choices": padded(choices, UNLABELLED, slots),
        "labels": padded(right, 0, slots),
    }
    return HeadRows(columns, example_ids, cuts)


def _groups(count: int, right: list[int]) -> Iterator[list[int]]:
    everywhere = right[:1] if count > _CHOICES_A_ROW else []
    others = [choice for choice in range(count) if choice not in everywhere]
    size = _CHOICES_A_ROW - len(everywhere)
    for start in range(0, len(others), size):
        yield sorted(others[start : start + size] + everywhere)


def span_rows(store: Fields, framing: Framing, max_length: int, overlap: int) -> HeadRows:
    """The question beside each of the windows that slide over its context.

    `context` says where a row's window starts and stops, and `skipped` how much of the context
    came before. `labels` are the answer's first and last place, or 0 if the window lacks it.
    """
    rows, context, skipped, labels, example_ids, cuts, lost = [], [], [], [], [], [], []
    room = framing.room(max_length, 2)
    fields = store["first"], store["second"], store["labels"]
    for example, (whole, tokens, answer) in enumerate(zip(*fields, strict=True)):
        question = whole[: min(_LONGEST_QUESTION, room // 2)]
        width, found = room - len(question), not len(answer)
        stride = width - min(overlap, width // 2)
        for start in range(0, max(len(tokens) - width, 0) + stride, stride):
            window = tokens[start : start + width]
            rows.append(framing.join(question, window))
            first = rows[-1].first_length + len(framing.between)
            inside = bool(len(answer)) and start <= answer[0] and answer[1] < start + width
            found |= inside
            context.append((first, first + len(window)))
            labels.append(answer - start + first if inside else (0, 0))
            skipped.append(start)
            example_ids.append(example)
        cuts.append(len(whole) - len(question))
        lost.append(not found)
    columns = {"context": context, "skipped": skipped, "labels": labels}
    arrays = {name: np.array(column, np.int32) for name, column in columns.items()}
    return HeadRows(joined_columns(rows, framing, max_length) | arrays, example_ids, cuts, lost)
