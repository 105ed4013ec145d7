"""The generated pages of the manual leave nothing out. `make docs` checks their links."""

import functools
import importlib
import re

import pytest

from scripts.manual import macros, markup, reference
from tests import tiny

PUBLIC = ["isoflop", *(f"isoflop.{name}" for name in ("objectives", "models", "testing", "extend"))]
PUBLIC += [f"isoflop.extend.{file.stem}" for file in tiny.ROOT.glob("isoflop/extend/[a-z]*.py")]


@functools.cache
def page(name):
    return reference.completed(name, (tiny.ROOT / "docs" / name).read_text())


@pytest.mark.parametrize("module", sorted(PUBLIC))
def test_every_public_name_has_an_entry(module):
    entries = dict(re.findall(r"\{#([\w.]+)\}\n\n(.*?)(?=^##|\Z)", page("api.md"), re.S | re.M))
    names = [name.strip("_") for name in importlib.import_module(module).__all__]
    assert [name for name in names if not entries.get(f"{module}.{name}", "").strip()] == []


def test_an_entry_has_its_keywords_with_their_defaults_and_meanings():
    assert "Study.run(output: PathLike, progress:" in page("api.md")
    assert re.search(r"(?m)^\| `noise_density` \| `0.15` \| \w+ .*Type:", page("api.md"))
    assert "| `data_dir` |" in page("api.md")  # A keyword of Study's, three base classes down.
    assert "### `FineTuning`" in page("macros.md")


def test_every_command_and_flag_that_help_shows_has_an_entry(capsys):
    from isoflop.cli import main

    def check(*words):
        with pytest.raises(SystemExit):
            main.run([*words, "--help"])
        shown = capsys.readouterr().out
        if words:
            section = page("commands.md").split(f"## `isoflop {' '.join(words)}`")[1].split("##")[0]
            if "(#gin-flags)" in section:
                section += page("commands.md").split("## Gin flags")[1].split("##")[0]
            for flag in re.findall(r"(?m)^  (--[\w-]+)", shown):
                assert re.search(rf"`{flag}\b", section), (words, flag)
        return 1 + sum(check(*words, word) for word in re.findall(r"(?m)^    ([a-z]\S+)", shown))

    assert check() > 25


def test_every_macro_is_described():
    """If this fails, give the macro a comment in the gin file that defines it."""
    gin = "\n".join(file.read_text() for file in tiny.ROOT.glob("isoflop/gin/**/*.gin"))
    tables, _ = page("macros.md").split("## Bindings")
    rows = re.findall(r"(?m)^\| `(\w+)` \| .* \| (.*) \|$", tables)
    assert {name for name, _ in rows} == set(re.findall(r"(?m)^([A-Z]\w*) *=", gin))
    assert [name for name, meaning in rows if not meaning] == []


def test_a_macros_comment_is_beside_it_or_just_above(tmp_path):
    file = tmp_path / "mine.gin"
    file.write_text("# Title\n\nA = 1\n# Two\n# lines.\nB = '#'\nC = [1]  # Beside.\nC.d = 2\n")
    found = {
        n: (m.default, markup.prose(m.description)) for n, m in macros.defined_in(file).items()
    }
    assert found == {"A": ("1", ""), "B": ("'#'", "Two lines."), "C": ("[1]", "Beside.")}


def test_plain_text_stays_text():
    assert markup.prose("[MASK] or <extra_id_0> | `a<b`. See docs/data.md#statistics.") == (
        r"\[MASK\] or &lt;extra_id_0> \| `a<b`. See [data.md#statistics](data.md#statistics)."
    )
