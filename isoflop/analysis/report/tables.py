"""Tables of text, written as Markdown or LaTeX. Cells are escaped, so none is read as markup."""

import dataclasses
import re
from collections.abc import Sequence

_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}",
    "±": r"$\pm$", "×": r"$\times$",
    **{character: "\\" + character for character in "&%$#_{}"},
    # After a row's end, these would be taken for its options.
    **{character: "{" + character + "}" for character in "[]*"},
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class ReportTable:
    """`notes` go below it, and explain the marks in its cells."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def without_empty_columns(self) -> "ReportTable":
        kept = [n for n in range(len(self.columns)) if any(row[n] for row in self.rows)]
        columns, *rows = ([row[n] for n in kept] for row in (self.columns, *self.rows))
        return ReportTable(self.title, columns, rows, self.notes)

    def markdown(self) -> str:
        head, *body = (" | ".join(map(_markdown, row)) for row in (self.columns, *self.rows))
        lines = [head, " | ".join(["---"] * len(self.columns)), *body]
        table = "".join(f"| {line} |\n" for line in lines)
        notes = "".join(f"\n{_markdown(note)}\n" for note in self.notes)
        return f"## {_markdown(self.title)}\n\n{table}{notes}"

    def latex(self) -> str:
        """Returns a `table` environment, which needs the package booktabs."""
        head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in (self.columns, *self.rows))
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex(self.title)}}}",
            rf"\begin{{tabular}}{{{'l' * len(self.columns)}}}",
            *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            *(rf"\par{{\raggedright\footnotesize {_latex(note)}\par}}" for note in self.notes),
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    spelt = "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", spelt).replace("--", "-{}-")
