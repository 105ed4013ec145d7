import gzip
import itertools
import json

import hypothesis
import pytest
from etils import epath
from hypothesis import strategies as st

from isoflop.corpus.cleaning import language, lists
from isoflop.corpus.cleaning.page import Page
from isoflop.corpus.cleaning.reading import read_documents
from isoflop.corpus.cleaning.rules import Rules, clean_lines, clean_page, filter_text
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.data.sentences import split_sentences
from isoflop.errors import UserError

PROSE = "The river rises in the hills. It flows through the city. Then it reaches the sea."
GERMAN = "Der Fluss entspringt in den Bergen. Er fließt durch die Stadt. Dann erreicht er das Meer."


@pytest.mark.parametrize(
    ("rule", "text", "off"),
    [
        ("long_page", f"{PROSE} " * 2400 + PROSE, {"max_page_characters": None}),
        (
            "long_word",
            f"{PROSE}\nThis is a long word: {'a' * 1000}.",
            {"max_word_characters": None},
        ),
        ("citation", f"{PROSE}[3] It is wide.", {"remove_citations": False}),
        ("no_end_mark", f"{PROSE}\nRead more about the river here", {"end_marks": None}),
        ("few_words", f"{PROSE}\nIt is very wide.", {"min_words": None}),
        ("lorem_ipsum", f"{PROSE} Lorem ipsum is here.", {"drop_lorem_ipsum": False}),
        ("javascript", f"{PROSE}\nThe map will need JavaScript.", {"drop_javascript": False}),
        ("curly_bracket", f"{PROSE} It bends like a {{.", {"drop_curly_brackets": False}),
        ("policy", f"{PROSE}\nPlease read our Privacy Policy.", {"policy_phrases": None}),
        ("few_sentences", PROSE.replace(". Then", ", and then"), {"min_sentences": None}),
        ("language", GERMAN, {"language": None}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_rule_has_a_setting_that_turns_it_off(rule, text, off):
    assert [removal.rule for removal in clean_page(Page(text), Rules()).removals] == [rule]
    assert clean_page(Page(text), Rules(**off)) == Page(text)


@pytest.mark.parametrize("detector", ["cld2", "langdetect"])
def test_detectors_take_any_text_and_other_languages(detector):
    assert language.detect(f"{PROSE}\x00\x7f\ufffe\U0010ffff", detector)[0] == "en"
    assert language.detect("12 34", detector) == ("un", 0)
    assert clean_page(Page(GERMAN), Rules(language="de", detector=detector)).text == GERMAN
    with pytest.raises(UserError, match="knows no language 'english'"):
        Rules(language="english", detector=detector)


@pytest.mark.slow
@pytest.mark.parametrize(("raw", "expected"), [(False, (123, 58, 2, 0)), (True, (263, 91, 5, 11))])
def test_how_well_the_detectors_agree_on_real_pages(real, raw, expected):
    files = (real / "data/commoncrawl").iterdir()
    pages = [
        Page(*d) for file in files for d in read_documents(epath.Path(file), ReadWarnings(), 2**24)
    ]
    if not raw:
        pages = [cleaned for page in pages if (cleaned := clean_lines(page, Rules())).text]
    fast, faithful = (
        {page.url for page in pages if filter_text(page, rules).text}
        for rules in (Rules(), Rules(detector="langdetect"))
    )
    assert (len(pages), len(faithful), len(faithful - fast), len(fast - faithful)) == expected


def test_domains_bring_their_subdomains_unless_realnews_lists_them(tmp_path):
    file = tmp_path / "domains"
    hosts = ["news.example", "www.news.example:80", "a.b.NEWS.example", "sport.news.example"]
    others = ["fakenews.example", "news.example.org", "other.example/news.example", ""]

    def kept(content):
        file.write_bytes(content)
        return [host for host in hosts + others if f"http://{host}/x" in lists.Domains(str(file))]

    assert kept(b"\xef\xbb\xbf# Ours\r\nhttps://www.News.example/ \r\n\r\n") == hosts
    assert kept(b'{\n"news.example": true\n}') == hosts
    assert kept(b'{"news.example": ["", "sport"]}') == [*hosts[:2], hosts[3]]
    for content, cause in ((b'{"news.example"', "is not a JSON list"), (b"\n", "is empty")):
        with pytest.raises(UserError, match=cause):
            kept(content)


@pytest.mark.parametrize(
    "marked",
    [
        "Dr. Smith met J. R. Jones at 3.30 p.m. on Jan. 5. |They talked.",
        '"Why?" she asked. |"Because!" |He left... and came back. |No. |So did I. |(Really.) |Yes',
        "1. Open the box. |see fig. 2 for the rest!! |Done",
    ],
)
def test_sentences_end_where_a_reader_would_end_them(marked):
    assert split_sentences(marked.replace("|", "")) == marked.split("|")


@hypothesis.given(st.text() | st.text("aI1 .?\"'"))
def test_sentences_join_up_to_their_line(line):
    assert "".join(split_sentences(line)) == line


def test_sentences_against_a_treebank_and_the_released_c4(real):
    text = (real / "data/ud/en_ewt-ud-test.conllu").read_text()
    right = found = wanted = 0
    for paragraph in text.split("# newpar")[1:]:
        gold = [f"{line[9:]} " for line in paragraph.split("\n") if line.startswith("# text = ")]
        ours, theirs = (
            set(itertools.accumulate(map(len, sentences[:-1])))
            for sentences in (split_sentences("".join(gold)), gold)
        )
        right, found, wanted = right + len(ours & theirs), found + len(ours), wanted + len(theirs)
    assert (right / found, right / wanted) == pytest.approx((0.976, 0.766), abs=0.001)

    with gzip.open(real / "data/text/c4_en_sample.jsonl.gz") as lines:
        released = [Page(json.loads(line)["text"]) for line in lines]
    assert sum(bool(clean_lines(page, Rules()).text) for page in released) == 995
