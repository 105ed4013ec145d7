"""Generated text and labels, so that the tests need no outside data."""

import json
import random

VOCABULARY_SIZE = 440

WORDS = {
    "DET": "the a this that every some".split(),
    "NOUN": "cook film river teacher garden window story doctor market letter horse city".split(),
    "VERB": "finds paints follows visits remembers carries watches opens builds answers".split(),
    "ADP": "near behind under without beside across".split(),
    "ADV": "quickly often rarely gently always never".split(),
}
ADJECTIVES = [
    "dull bitter broken negative ugly tired weak cruel".split(),
    "warm bright lovely positive clever happy brave kind".split(),
]
PATTERN = "DET ADJ NOUN ADV VERB DET NOUN ADP DET ADJ NOUN".split()


def sentence(chance):
    """Returns words, their tags, and whether the adjectives are pleasant."""
    mood = chance.randrange(2)
    tags = PATTERN[: chance.choice([3, 5, 7, 11])]
    words = [chance.choice(ADJECTIVES[mood] if tag == "ADJ" else WORDS[tag]) for tag in tags]
    return [*words, "."], [*tags, "PUNCT"], mood


def with_entities(chance):
    """Returns a sentence's words, each with its tag. A noun and its adjective are a person."""
    words, tags, _ = sentence(chance)
    inner = {"ADJ": "B-PER", "ADJ NOUN": "I-PER", "DET NOUN": "B-PER"}
    return [
        (word, inner.get(tag) or inner.get(f"{before} {tag}", "O"))
        for word, before, tag in zip(words, ["", *tags], tags, strict=False)
    ]


def documents(count, seed=0):
    chance = random.Random(seed)
    return [
        " ".join(word for _ in range(chance.randrange(1, 9)) for word in sentence(chance)[0])
        for _ in range(count)
    ]


def write_corpus(folder, seed=0):
    folder.mkdir(exist_ok=True)
    lines = [json.dumps({"text": text}) + "\n" for text in documents(1500, seed)]
    (folder / "text.jsonl").write_text("".join(lines))
    return folder


def write_benchmarks(folder, seed=1):
    chance = random.Random(seed)
    (folder / "glue/SST-2").mkdir(parents=True, exist_ok=True)
    (folder / "ud").mkdir(exist_ok=True)
    for split, count in (("train", 400), ("dev", 51)):
        sentences = [sentence(chance) for _ in range(count)]
        rows = [f"{' '.join(words)}\t{mood}\n" for words, _, mood in sentences]
        (folder / f"glue/SST-2/{split}.tsv").write_text("sentence\tlabel\n" + "".join(rows))
        (folder / f"ud/xx-ud-{split}.conllu").write_text("".join(map(conllu, sentences)))
    (folder / "c4").mkdir(exist_ok=True)
    for split, count in (("train", 20), ("validation", 5)):
        lines = [json.dumps({"text": text}) + "\n" for text in documents(count, seed + count)]
        (folder / f"c4/c4-{split}.00000-of-00001.json").write_text("".join(lines))
    (folder / "ud/xx-ud-test.conllu").write_text(conllu(sentence(chance)))
    write_entities(folder)
    return folder


def write_entities(folder):
    chance = random.Random(3)
    (folder / "wnut17").mkdir(exist_ok=True)
    (folder / "uner").mkdir(exist_ok=True)
    for split, name, count in (
        ("train", "wnut17train.conll", 24),
        ("dev", "emerging.dev.conll", 9),
        ("test", "emerging.test.annotated", 4),
    ):
        wnut = uner = ""
        for words in (with_entities(chance) for _ in range(count)):
            wnut += "".join(f"{w}\t{tag}\n" for w, tag in words).replace("PER", "person") + "\n"
            rows = (f"{n}\t{w}\t{tag}\t-\t-\n" for n, (w, tag) in enumerate(words, start=1))
            uner += f"# text = …\n{''.join(rows)}\n"
        (folder / "wnut17" / name).write_text(wnut)
        (folder / f"uner/en_ewt-ud-{split}.iob2").write_text(uner)


def conllu(sentence):
    rows = [
        f"{n}\t{word}\t_\t{tag}\t_\t_\t0\tdep\t_\t_\n"
        for n, (word, tag) in enumerate(zip(*sentence[:2], strict=True), start=1)
    ]
    return "# text = …\n" + "".join(rows) + "\n"


def with_sentinels(model):
    """A SentencePiece model laid out as T5X's default, cc_all.32000.100extra."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString(model)
    for number in range(99, -1, -1):
        proto.pieces.add(piece=f"▁<extra_id_{number}>", type=ModelProto.SentencePiece.USER_DEFINED)
    return proto.SerializeToString()
