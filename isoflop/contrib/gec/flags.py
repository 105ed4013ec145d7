"""The flags of `isoflop gec`. Like the rest of the command line, it imports nothing heavy."""

import argparse

from isoflop.extend import positive

_ANNOTATED = "M2 files, or sources such as dev.src with dev.ref0 or dev.tgt beside them"


def add_flags(command: argparse.ArgumentParser) -> None:
    actions = command.add_subparsers(dest="action", required=True, metavar="ACTION")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("--encoding", default="utf-8", help="of the files (default: utf-8)")
        return action

    correct = add("correct", "Correct text. Output line n is input line n.")
    correct.add_argument("file", nargs="?", help="text or M2; by default standard input")
    correct.add_argument("--output", help="a file; by default standard output")
    _add_models(correct)
    correct.add_argument("--keep_bias", type=float, help="add this to the probability of $KEEP")
    correct.add_argument(
        "--min_error_probability", type=float, help="for one word, or its sentence is left alone"
    )
    correct.add_argument(
        "--beams", type=positive, help="for a model that rewrites; by default greedy"
    )
    correct.add_argument(
        "--tokenized", action=argparse.BooleanOptionalAction, dest="tokenised",
        help="each line is a sentence with spaces between all tokens; by default, guessed",
    )  # fmt: skip

    score = add("score", "Score corrections by MaxMatch, and against references by GLEU too.")
    score.add_argument("hypotheses", help="a corrected sentence on each line; - is standard input")
    _add_gold(score)
    score.add_argument("--official", action="store_true", help="the default, and the only way")

    tune = add("tune", "Find the keep bias and minimum error probability with the best F0.5.")
    _add_models(tune)
    _add_gold(tune)

    tags = add("tags", "Print each sentence's words and tags as JSON Lines.")
    tags.add_argument("files", nargs="+", help=_ANNOTATED)

    coverage = add("coverage", "Say how many of the needed changes the commonest tags make.")
    coverage.add_argument("files", nargs="+", help=f"to choose tags from: {_ANNOTATED}")
    coverage.add_argument("--on", required=True, help="the file whose changes are needed")
    coverage.add_argument(
        "--size", type=int, action="append", dest="sizes",
        help="a number of tags; may be repeated (default: 100, 1000 and 5000)",
    )  # fmt: skip


def _add_models(action: argparse.ArgumentParser) -> None:
    action.add_argument(
        "--checkpoint", action="append", required=True, dest="checkpoints", metavar="FOLDER",
        help="repeat it for an ensemble",
    )  # fmt: skip
    action.add_argument("--iterations", type=positive, help="the most passes; by default 5")
    action.add_argument("--batch_size", type=positive, default=128)


def _add_gold(action: argparse.ArgumentParser) -> None:
    gold = action.add_mutually_exclusive_group(required=True)
    gold.add_argument("--m2", metavar="GOLD", help="the sentences and their annotators' edits")
    gold.add_argument("--source", metavar="FILE", help="the sentences, one on each line")
    action.add_argument(
        "--reference", action="append", default=[], dest="references", metavar="FILE",
        help="corrections of --source; may be repeated (default: dev.ref0 and so on for dev.src)",
    )  # fmt: skip
    action.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
