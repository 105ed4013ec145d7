"""What the release stored opens, resumes and scores today as it did then."""

import pathlib

import pytest

from tests.released import uses

EXPECTED = uses.read_json(pathlib.Path(__file__).with_name("expected.json"))
# Relative. Another instruction set, without the compiler's optimisations, moves these numbers by up
# to 5e-7. A fresh optimiser or a wrong batch moves a loss by 1e-3 or more.
TOLERANCE = 2e-5


def differences(expected, found, place=""):
    """Yields a line for each value that is not the release's. New keys in a dict are allowed."""
    if isinstance(expected, dict) and isinstance(found, dict):
        for key, value in expected.items():
            yield from differences(value, found.get(key, "missing"), f"{place}/{key}")
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        for number, pair in enumerate(zip(expected, found, strict=True)):
            yield from differences(*pair, f"{place}/{number}")
    elif found != (pytest.approx(expected, TOLERANCE) if isinstance(expected, float) else expected):
        yield f"{place}: the release gave {expected}, and today's code gives {found}"


@pytest.mark.parametrize(
    "use", [*uses.QUICK, *(pytest.param(use, marks=pytest.mark.slow) for use in uses.SLOW)]
)
def test_it_gives_what_the_release_gave(use, isoflop, stored):
    changed = list(differences(EXPECTED[use.__name__], use(isoflop)))
    assert not changed, "\n".join(changed)


def test_a_study_knows_which_jobs_are_finished(isoflop, stored):
    plan = " ".join(uses.run(isoflop, f"{uses.STUDY} --dry_run").out.split())
    assert "To run: 1 of 5 pretraining jobs and 1 of 5 read-outs" in plan
