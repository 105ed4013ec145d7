"""Fine-tuning in Transformers. It shares only isoflop's readers of the files, and its metrics."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from isoflop.data.dataset import Declaration, Example
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.kinds import kind_named

Row = dict[str, Any]


def score(
    name: str,
    task: str,
    seed: int,
    data: str,
    steps: int,
    rate: float,
    size: int,
    length: int,
    metric: str,
    count: int,
) -> float:
    dataset: Any = Catalog(data_dir=data).task(task)
    declared, spans = dataset.declaration, dataset.declaration.kind == "span"
    torch.manual_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if spans:
        model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    else:
        labels = len(declared.labels) or 1
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=labels
        )

    def batch_of(rows: Sequence[Row]) -> Row:
        kept = [{key: value for key, value in row.items() if key != "extra"} for row in rows]
        return dict(tokenizer.pad(kept, return_tensors="pt"))

    rows = list(_rows(tokenizer, declared, list(dataset.read("train", ReadWarnings())), length))
    chance = np.random.default_rng(seed)
    order = itertools.chain.from_iterable(chance.permutation(len(rows)) for _ in itertools.count())
    optimizer = torch.optim.AdamW(model.parameters(), rate, eps=1e-6, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / (0.1 * steps)) * (1 - step / steps)
    )
    model.train()
    for _ in range(steps):
        model(**batch_of([rows[n] for n in itertools.islice(order, size)])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    examples = list(itertools.islice(dataset.read("validation", ReadWarnings()), count))
    rows, best = list(_rows(tokenizer, declared, examples, length)), {}
    model.eval().requires_grad_(False)
    for first in range(0, len(rows), 64):
        output = model(**batch_of(rows[first : first + 64]))
        for n, row in enumerate(rows[first : first + 64]):
            number, offsets = row["extra"]
            if spans:
                found = _best_span(output.start_logits[n], output.end_logits[n], offsets)
                answer = found[0], examples[number].texts[1][found[1] : found[2]]
                best[number] = max(best.get(number, answer), answer)
            else:
                logits = output.logits[n]
                best[number] = (
                    0,
                    declared.labels[logits.argmax()] if declared.labels else logits.item(),
                )
    targets = [
        kind_named(declared.kind).reference(declared, example)["target"] for example in examples
    ]
    measure = kind_named(declared.kind).metrics_named([metric], declared.labels)[metric]
    return measure(targets, [best[number][1] for number in range(len(examples))])


def _rows(
    tokenizer: Any, declared: Declaration, examples: Sequence[Example], length: int
) -> Iterator[Row]:
    texts = list(map(list, zip(*(example.texts for example in examples), strict=True)))
    if declared.kind != "span":
        encoded = tokenizer(*texts, truncation=True, max_length=length)
        for number, example in enumerate(examples):
            label = str(example.labels[0])
            target = declared.labels.index(label) if declared.labels else float(label)
            row = {key: column[number] for key, column in encoded.items()}
            yield row | {"labels": target, "extra": (number, None)}
        return
    encoded = tokenizer(
        *texts, truncation="only_second", max_length=length, stride=length * 7 // 16,
        return_overflowing_tokens=True, return_offsets_mapping=True,
    )  # fmt: skip
    for n, number in enumerate(encoded["overflow_to_sample_mapping"]):
        sides = zip(encoded["offset_mapping"][n], encoded.sequence_ids(n), strict=True)
        offsets = {place: span for place, (span, side) in enumerate(sides) if side == 1}
        start = examples[number].answer_start
        stop = start + len(str(examples[number].labels[0]))
        inside = [place for place, (a, b) in offsets.items() if b > start and a < stop]
        whole = inside and offsets[inside[0]][0] <= start and offsets[inside[-1]][1] >= stop
        yield {key: encoded[key][n] for key in tokenizer.model_input_names} | {
            "start_positions": inside[0] if whole else 0,
            "end_positions": inside[-1] if whole else 0,
            "extra": (number, offsets),
        }


def _best_span(starts: torch.Tensor, ends: torch.Tensor, offsets: dict) -> tuple[float, int, int]:
    places = list(offsets)
    sums = starts[places][:, None] + ends[places]
    sums = sums.where(torch.ones_like(sums).triu().tril(29) > 0, -torch.inf)
    first, last = divmod(int(sums.argmax()), len(places))
    return sums.max().item(), offsets[places[first]][0], offsets[places[last]][1]
