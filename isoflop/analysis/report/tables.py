"""Tables of text, written as Markdown or LaTeX. Cells are escaped, so none is read as markup."""

import dataclasses
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from isoflop.analysis.paper.latex import escaped, prose
from isoflop.analysis.terms import power_text, with_powers

# The columns whose numbers are printed as powers of ten.
_OF_POWERS = ("FLOPs", "budget", "parameters", "tokens")
# LaTeX's sizes are guessed from the text, for the narrowest common two-column page. In points.
_COLUMN, _PAGE, _BETWEEN = 219, 455, 8
_CHARACTER = {r"\small": 4.7, r"\footnotesize": 4.3}
_LONGEST_LINE, _MOST_LINES = 26, 42
_MARKS = re.compile(r" \[([a-z]{1,2}(?:, [a-z]{1,2})*)\]$")
_COLLAPSED = "† Some runs collapsed to one answer, and count at their scores."


@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
    """A cell that holds a number.

    Attributes:
        margin: what follows its ±, if anything does.
        collapsed: how many of its runs did, such as "1 of 3".
        marks: the letters of its caveats, such as "a, c".
    """

    number: str
    margin: str = ""
    collapsed: str = ""
    marks: str = ""
    is_best: bool = False

    @property
    def rest(self) -> str:
        """All that follows the number."""
        parts = {" ± {}": self.margin, " ({} collapsed)": self.collapsed, " [{}]": self.marks}
        return "".join(form.format(part) for form, part in parts.items() if part)

    def __str__(self) -> str:
        return self.number + self.rest


Entries = Sequence[str | Reading]


@dataclasses.dataclass(frozen=True)
class ReportTable:
    """A table with its caption.

    Attributes:
        notes: go below it, and explain the marks in its cells.
        caption: sentences that follow the title.
        keys: how many of the first columns say what a row is.
        rules: the rows that start a group.
        label: by which LaTeX refers to it.
    """

    title: str
    columns: Sequence[str]
    entries: Sequence[Entries]
    notes: Sequence[str] = ()
    caption: str = ""
    keys: int = 1
    rules: Sequence[int] = ()
    label: str = ""

    @property
    def rows(self) -> list[Sequence[str]]:
        """The entries as plain text."""
        return [type(row)(map(str, row)) for row in self.entries]  # type: ignore[call-arg, misc]

    def without_empty_columns(self) -> "ReportTable":
        return self._of([n for n in range(len(self.columns)) if any(r[n] for r in self.entries)])

    def with_powers(self) -> "ReportTable":
        """Returns it with large numbers as they are printed: 2×10¹⁰ for 2e10."""

        def typeset(column: str, cell: str | Reading) -> str | Reading:
            if column not in _OF_POWERS or isinstance(cell, Reading):
                return cell
            return re.sub(r"\b\d(\.\d+)?e\d+\b", lambda n: power_text(float(n[0])), cell)

        entries = [list(map(typeset, self.columns, row)) for row in self.entries]
        return dataclasses.replace(self, entries=entries, notes=list(map(with_powers, self.notes)))

    def markdown(self) -> str:
        head, *body = (" | ".join(map(_markdown, row)) for row in (self.columns, *self.entries))
        lines = [head, " | ".join(["---"] * len(self.columns)), *body]
        table = "".join(f"| {line} |\n" for line in lines)
        notes = "".join(f"\n{_markdown(note)}\n" for note in (self.caption, *self.notes) if note)
        return f"## {_markdown(self.title)}\n\n{table}{notes}"

    def latex(self) -> str:
        """Returns floats that need only booktabs: one, or more if it would run off the page."""
        first, *later = self.with_powers()._pages()
        more = {"title": f"{self.title}, continued", "caption": "", "label": ""}
        pages = [first, *(dataclasses.replace(page, **more) for page in later)]  # type: ignore[arg-type]
        pages[:-1] = [dataclasses.replace(page, notes=()) for page in pages[:-1]]
        return "\n".join(page._float() for page in pages)

    def _of(self, kept: Sequence[int]) -> "ReportTable":
        return dataclasses.replace(
            self,
            columns=[self.columns[n] for n in kept],
            entries=[[row[n] for n in kept] for row in self.entries],
            keys=sum(n < self.keys for n in kept),
        )

    def _pages(self) -> Iterator["ReportTable"]:
        """Yields as few equal parts as fit on a page each. All repeat the `keys`."""
        keys, rest = list(range(self.keys)), range(self.keys, len(self.columns))
        parts = [self]
        for count in range(2, len(rest) + 1):
            if all(part._width(r"\footnotesize") <= _PAGE for part in parts):
                break
            size = -(-len(rest) // count)
            parts = [self._of([*keys, *rest[n : n + size]]) for n in range(0, len(rest), size)]
        for part in parts:
            heights = (max(len(_lines(cell)) for cell in row) for row in part.entries)
            pages = [(total - 1) // _MOST_LINES for total in itertools.accumulate(heights)]
            for page in dict.fromkeys(pages or [0]):
                mine = [n for n, its in enumerate(pages) if its == page]
                rules = [mine.index(n) for n in self.rules if n in mine]
                yield dataclasses.replace(
                    part, entries=[part.entries[n] for n in mine], rules=rules
                )

    def _lengths(self) -> list[int]:
        """Returns each column's width in characters. Its head is wrapped to that."""
        lengths = []
        for n, head in enumerate(self.columns):
            words = head.replace(", ", "").replace(" [", "").split()  # Raised letters do not wrap.
            lines = [*words, *(line for row in self.entries for line in _lines(row[n]))]
            lengths.append(min(max(len(head) // 3, 1, *map(len, lines)), _LONGEST_LINE))
        return lengths

    def _width(self, size: str) -> float:
        return _CHARACTER[size] * sum(self._lengths()) + _BETWEEN * (len(self.columns) - 1)

    def _float(self) -> str:
        kind = "table" if self._width(r"\small") <= _COLUMN else "table*"
        size = r"\small" if self._width(r"\small") <= _PAGE else r"\footnotesize"
        # A column of readings is two, so that their ± signs line up.
        paired = [
            any(isinstance(row[n], Reading) for row in self.entries)
            for n in range(len(self.columns))
        ]
        heads = map(_head, self.columns, self._lengths())
        head = " & ".join(map(_stacked, heads, paired, itertools.repeat("b")))
        lines = [
            rf"\begin{{{kind}}}[tbp]",
            rf"\caption{{{prose(f'{self.title}. {self.caption}')}}}",
            *[rf"\label{{{self.label}}}"] * bool(self.label),
            rf"\smallskip\centering{size}\setlength{{\tabcolsep}}{{{_BETWEEN // 2}pt}}",
            rf"\begin{{tabular}}{{@{{}}{''.join('r@{}l' if p else 'l' for p in paired)}@{{}}}}",
            *(r"\toprule", head + r" \\", r"\midrule"),
        ]
        for n, row in enumerate(self.entries):
            lines += [r"\midrule"] * (n in self.rules and n > 0)
            lines.append(" & ".join(map(_latex, row, paired)) + r" \\")
        lines += [r"\bottomrule", r"\end{tabular}"]
        cells = itertools.chain(*self.entries)
        has_fallen = any(isinstance(cell, Reading) and cell.collapsed for cell in cells)
        if notes := "\n".join(map(prose, [*[_COLLAPSED] * has_fallen, *self.notes])):
            lines.append(rf"\par\smallskip{{\raggedright\scriptsize {notes}\par}}")
        return "\n".join([*lines, rf"\end{{{kind}}}"]) + "\n"


class _Wrapper(textwrap.TextWrapper):
    """Also breaks a name after an underscore."""

    wordsep_re = re.compile(r"(\s+|[^\s_-]*[_-])")


def _markdown(cell: str | Reading) -> str:
    if isinstance(cell, Reading) and cell.is_best:
        return f"**{cell.number}** {_markdown(cell.rest)}"
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(str(cell).split()))


def _lines(cell: str | Reading) -> list[str]:
    """Returns its lines in LaTeX. A reading's is only as long as what is printed."""
    if isinstance(cell, Reading):
        small = f" ±{cell.margin}" * bool(cell.margin) + cell.marks[::3] + cell.collapsed[:1]
        return [cell.number + small[: round(0.8 * len(small))]]
    return _Wrapper(_LONGEST_LINE).wrap(cell) or [""]


def _head(text: str, length: int) -> Iterator[str]:
    """Yields its lines in LaTeX, with the letters of its caveats raised."""
    for part in text.split("\n"):
        name, marks = (*_MARKS.split(part), "")[:2]
        *lines, last = _Wrapper(length).wrap(name) or [""]
        yield from map(escaped, lines)
        yield escaped(last) + _raised(marks)


def _raised(marks: str) -> str:
    return rf"\textsuperscript{{{escaped(marks.replace(' ', ''))}}}" * bool(marks)


def _latex(cell: str | Reading, paired: bool) -> str:
    if not isinstance(cell, Reading):
        return _stacked(map(escaped, _lines(cell)), paired, "t")
    number = rf"\textbf{{{escaped(cell.number)}}}" if cell.is_best else escaped(cell.number)
    margin = rf"{{\scriptsize\,$\pm$\,{cell.margin}}}" if cell.margin else ""
    return f"{number} & {margin}" + _raised("†" * bool(cell.collapsed) + cell.marks)


def _stacked(latex: Iterable[str], paired: bool, level: str) -> str:
    lines = list(latex)
    text, side = r" \\ ".join(lines), "c" if paired else "l"
    if len(lines) > 1:
        text = rf"\begin{{tabular}}[{level}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"
    return rf"\multicolumn{{2}}{{c}}{{{text}}}" if paired else text
