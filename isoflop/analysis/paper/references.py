"""BibTeX: the papers behind the built-in objectives and data, and entries that users add."""

import functools
import importlib.resources
import re
from collections.abc import Iterator

# A folder that is a task may hold its own entries in this file.
FILE_NAME = "CITATION.bib"

# By stored name: what a paper calls it, and the keys of its entries in references.bib.
OBJECTIVES = {
    "MaskedLanguageModel": ("masked language modelling", "devlin2019bert"),
    "ReplacedTokenDetection": ("replaced-token detection", "clark2020electra"),
    "ReplaceMlm": ("Replace MLM", "clark2020electra"),
    "AllTokensMlm": ("All-Tokens MLM", "clark2020electra"),
    "SpanCorruption": ("span corruption", "raffel2020exploring"),
    "Denoising": ("text-to-text denoising", "raffel2020exploring"),
    "CausalLanguageModel": ("causal language modelling", "radford2018improving"),
    "CausalThenMlm": ("causal and then masked language modelling", "gisserot2025should"),
    "GptBert": ("GPT-BERT", "charpentier2024gpt"),
    "MaskedNextToken": ("masked next-token prediction", "charpentier2024gpt"),
    "MaskedDiffusion": ("masked diffusion", "sahoo2024simple"),
    "BidirectionalLanguageModel": ("two-way language modelling", "peters2018deep"),
    "PermutationLanguageModel": ("permutation language modelling", "yang2019xlnet"),
    "CocoLm": ("COCO-LM", "meng2021coco"),
    "SpacTor": ("SpacTor", "ye2024spactor"),
    "SpansAndReplacements": ("span corruption with replaced-token detection", "ye2024spactor"),
    "FillInTheMiddle": ("fill-in-the-middle", "bavarian2022efficient"),
    "UL2": ("UL2", "tay2023ul2"),
    "Distillation": ("distillation", "hinton2015distilling"),
}
OPTIMISERS = {"AdamW": "loshchilov2019decoupled", "Adafactor": "shazeer2018adafactor"}
PARAMETRISATIONS = {"mup": ("muP", "yang2022tensor"), "completep": ("CompleteP", "dey2025lazy")}
# A task of GLUE or SuperGLUE also has those of each name that it starts with.
_DATA = {
    "glue": "wang2019glue", "glue_cola": "warstadt2019neural", "glue_sst2": "socher2013recursive",
    "glue_mrpc": "dolan2005automatically", "glue_stsb": "cer2017semeval",
    "glue_mnli": "williams2018broad", "glue_qnli": "rajpurkar2016squad",
    "super_glue": "wang2019superglue", "squad_v1": "rajpurkar2016squad",
    "squad_v2": "rajpurkar2018know", "race": "lai2017race", "ud_pos": "nivre2020universal",
    "wnut17": "derczynski2017results", "uner_en": "mayhew2024universal",
    "blimp": "warstadt2020blimp", "zorro": "huebner2021babyberta",
    "lambada": "paperno2016lambada", "c4": "raffel2020exploring",
    "cnn_dailymail": "hermann2015teaching", "imdb_reviews": "maas2011learning",
    **dict.fromkeys(
        ("rotten_tomatoes", "swapped_words", "swapped_sentences", "missing_words", "word_order"),
        "pang2005seeing",
    ),
}  # fmt: skip
_START = re.compile(r"@\w+\s*\{\s*([\w:./+-]+)\s*,", re.ASCII)


def of_data(name: str) -> list[str]:
    """Returns the keys for a built-in task or corpus."""
    is_part = name.startswith(("glue_", "super_glue_"))
    return [k for n, k in _DATA.items() if n == name or (is_part and name.startswith(f"{n}_"))]


@functools.cache
def built_in() -> dict[str, str]:
    return entries_in(importlib.resources.files(__package__).joinpath("references.bib").read_text())


def entries_in(text: str) -> dict[str, str]:
    """Returns the BibTeX entries in any text, such as a docstring, by their keys."""
    return dict(_entries(text))


def _entries(text: str) -> Iterator[tuple[str, str]]:
    for start in _START.finditer(text):
        depth = 0
        for end in range(start.start(), len(text)):
            depth += {"{": 1, "}": -1}.get(text[end], 0)
            if text[end] == "}" and not depth:
                yield start[1], text[start.start() : end + 1]
                break
