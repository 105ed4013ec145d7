"""Against `c4_utils`, which made the released C4, with both using our sentence splitter."""

import collections
import importlib
import pickle
import re
import types

import hypothesis
import pytest
from etils import epath
from hypothesis import strategies as st

from isoflop.corpus.cleaning import crawl, lists
from isoflop.corpus.cleaning.job import Cleaning
from isoflop.corpus.cleaning.page import Page
from isoflop.corpus.cleaning.reading import read_documents
from isoflop.corpus.cleaning.rules import Rules, clean_lines, filter_page
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.data.sentences import split_sentences
from isoflop.data.workers import Workers
from tests.made_up import crawls

THEIR_NAMES = {
    "long_word": "line-filtered:too_long_word",
    "no_end_mark": "line-filtered:no_endmark",
    "few_words": "line-filtered:too_short",
    "javascript": "line-filtered:javascript",
    "policy": "line-filtered:policy",
    "lorem_ipsum": "filtered:loremipsum",
    "curly_bracket": "filtered:squigglybracket",
    "few_sentences": "filtered:too_few_sentences",
}
FRAGMENT = st.sampled_from([
    *["It was a very fine day. ", "one two three four ", "five.\n", ".\n"] * 6,
    " ", "\n", "\r", "\u2028", "\xa0", "?", "!", '"', "”", "...", "[12]", "[]", "[edit]", "[٣]",
    "[citation needed]", "[x]", "{", "Lorem Ipsum", "JavaScript", "Terms of Use", "privacy policy",
    "cookie policy", "uses cookies", "use of cookies", "use cookies", "x" * 1000,
])  # fmt: skip


@pytest.fixture(scope="module")
def c4_utils():
    module = importlib.import_module("tensorflow_datasets.text.c4_utils")
    # With a splitter in place, it does not download NLTK's.
    module._SENTENCE_TOKENIZER = types.SimpleNamespace(
        tokenize=lambda text: [s for line in text.splitlines() for s in split_sentences(line)]
    )
    return module


def assert_same_decisions(c4_utils, text):
    counted = collections.Counter()
    clean = c4_utils.get_clean_page_fn()
    theirs = list(
        clean(c4_utils.PageFeatures(text=text), counter_inc_fn=lambda n: counted.update([n]))
    )
    ours = clean_lines(Page(text), Rules())
    assert ours.text == (theirs[0].text if theirs else "")
    for removal in ours.removals:
        if removal.rule != "citation":
            assert counted[THEIR_NAMES[removal.rule]] == (removal.pages or removal.lines)


@hypothesis.settings(max_examples=500)
@hypothesis.given(st.lists(FRAGMENT, min_size=10, max_size=40).map("".join))
def test_line_rules_decide_alike_on_awkward_pages(c4_utils, text):
    assert_same_decisions(c4_utils, text)


@hypothesis.settings(max_examples=200)
@hypothesis.given(st.lists(st.sampled_from(["bad", "Worse", " ", "word", "_", "-", "é", "1", "$"])))
def test_bad_words_are_found_alike(c4_utils, tmp_path_factory, pieces):
    words, file = ["bad", "worse word", "$"], tmp_path_factory.getbasetemp() / "words"
    file.write_text("\n".join(words))
    page = c4_utils.PageFeatures(text="".join(pieces), language="en")
    passes = c4_utils.get_badwords_filter_fn({"en": words})(page)
    assert (lists.BadWords(str(file)).find(page.text) is None) == passes


def test_every_real_page_is_read_and_decided_alike(c4_utils, real):
    ours, theirs, notes = [], [], ReadWarnings()
    for file in sorted((real / "data/commoncrawl").iterdir()):
        ours += read_documents(epath.Path(file), notes, 2**24)
        theirs += c4_utils.split_wet_file(str(file))
    assert (len(ours), len(theirs)) == (263, 264)
    truncated = theirs[262]  # The builder takes it for a page.
    assert truncated.url in notes.messages()[0]
    taken_for_a_header = re.compile(r"\n(WARC|Content-|CONTENT-).*")
    assert [(taken_for_a_header.sub("", text), *rest) for text, *rest in ours] == [
        (page.text, page.url, page.timestamp) for page in theirs if page is not truncated
    ]
    for document in ours:
        assert_same_decisions(c4_utils, document.text)
    for page in theirs:
        assert bool(filter_page(Page(page.text), Rules()).text) == c4_utils.is_valid_length(page)
        assert lists.normalised_url(page.url) == page.normalized_url
        assert_same_decisions(c4_utils, page.text)


def built_by_them(c4_utils, files, bad_words, report):
    import apache_beam as beam

    with beam.Pipeline("FnApiRunner") as pipeline:
        pages = (
            pipeline
            | beam.Create([page for file in files for page in c4_utils.split_wet_file(str(file))])
            | beam.Filter(c4_utils.is_valid_length)
            | beam.Map(lambda page: (page.normalized_url, page))
            | beam.CombinePerKey(c4_utils.select_newest_page)
            | beam.Values()
            | beam.FlatMap(c4_utils.get_clean_page_fn())
        )
        _ = (
            c4_utils.remove_duplicate_text(pages)
            | beam.FlatMap(c4_utils.detect_english)
            | beam.Filter(c4_utils.get_badwords_filter_fn({"en": bad_words}))
            | beam.combiners.ToList()
            | beam.Map(lambda pages: report.write_bytes(pickle.dumps(pages)))
        )
    return pickle.loads(report.read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("pages", ["generated", "real"])
def test_the_whole_pipeline_gives_the_builders_corpus(c4_utils, pages, request, tmp_path):
    if pages == "real":
        data = request.getfixturevalue("real") / "data"
        files, words = sorted((data / "commoncrawl").iterdir()), data / "ldnoobw/en"
    else:
        dated = [(*page, f"2019-{n:04d}") for n, page in enumerate(crawls.pages(150))]
        files, words = [crawls.write_wet(tmp_path / "a.wet.gz", dated)], tmp_path / "words"
        words.write_text("cruel horse")
    theirs = built_by_them(c4_utils, files, words.read_text().splitlines(), tmp_path / "theirs")

    rules = Rules(detector="langdetect", bad_words=str(words), validation_one_in=10)
    crawl.clean(list(map(str, files)), epath.Path(tmp_path / "ours"), Cleaning(rules), Workers(1))
    held_out = c4_utils.get_hashed_url_filter_fn(lambda hashed: hashed % 10 == 0)
    for split in ("train", "validation"):
        ours = {r["url"]: r["text"] for r in crawls.written(tmp_path / "ours", split)}
        assert ours == {p.url: p.text for p in theirs if held_out(p) == (split == "validation")}
        assert ours
