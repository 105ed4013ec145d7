"""Makes this folder's fixtures with the release, commit 9e12868. It needs the `peers` extra.

    git worktree add ../released 9e12868
    python tests/released/freeze.py ../released

The fixtures stand for files on users' disks, so never make them with later code. Run this only to
add one. Unlike the tests, it may reach into the package, since that commit cannot change.
"""

import argparse
import contextlib
import getpass
import gzip
import inspect
import io
import json
import os
import pathlib
import random
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import types
from unittest import mock

import uses

HERE = pathlib.Path(__file__).resolve().parent
COMMIT = "9e12868"
# What the docs show besides the names in an `__all__`.
PYTHON_NAMES = """
    isoflop.data.vocabulary:Vocabulary.load isoflop.tasks.catalog:Catalog.task
    isoflop.tasks.seqio_bridge:add_task isoflop.tasks.seqio_bridge:add_mixture
    isoflop.tasks.seqio_bridge:c4_preprocessor isoflop.objectives:corruption.frame
    isoflop.objectives:corruption.shuffle isoflop.objectives:positions.scattered
    isoflop.objectives:PretrainingObjective.window isoflop.objectives:PretrainingObjective.columns
    isoflop.models:KeyStream.map isoflop.models:Transformer.encode
    isoflop.models:Transformer.target_logits
""".split()


def isoflop(*arguments, status=0):
    from isoflop.launch import cli

    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert cli.run(arguments) == status, arguments
    return types.SimpleNamespace(out=out.getvalue())


def write_json(name, content):
    (HERE / name).write_text(json.dumps(content, indent=1) + "\n")


def freeze_programs(checkout):
    (HERE / "programs").mkdir(exist_ok=True)
    for page in [checkout / "README.md", *(checkout / "docs").glob("*.md")]:
        if blocks := re.findall(r"```(?:sh|python|gin)\n.*?```\n", page.read_text(), re.DOTALL):
            (HERE / "programs" / f"{page.stem}.txt").write_text("\n".join(blocks))


def freeze_names(checkout):
    import gin

    import isoflop as package
    from isoflop import models, objectives
    from isoflop.launch import cli, configurables, gin_sources
    from isoflop.tasks import catalog

    def flags(parser, command):
        shown = [action for action in parser._actions if action.help != argparse.SUPPRESS]
        found = {command: " ".join(flag for one in shown for flag in one.option_strings)}
        for action in shown:
            for name, inner in action.choices.items() if isinstance(action.choices, dict) else ():
                found |= flags(inner, f"{command} {name}")
        return found

    configurables.register()
    modules, packaged = (package, objectives, models), checkout / "isoflop/gin"
    fields = {
        name.removeprefix("isoflop."): " ".join(inspect.signature(entry.wrapped).parameters)
        for name, entry in gin.config._REGISTRY.items()
        if name.startswith("isoflop.")
    }
    docs = "".join(page.read_text() for page in checkout.glob("docs/*.md"))
    names = {
        "python": [f"{m.__name__}:{name}" for m in modules for name in m.__all__] + PYTHON_NAMES,
        "configurables": fields,
        "macros": sorted(m for m in gin_sources.packaged_macros() if re.search(rf"\b{m}\b", docs)),
        "gin_files": sorted(f.relative_to(packaged).as_posix() for f in packaged.rglob("*.gin")),
        "tasks": [*catalog.BUILT_IN, *catalog.GROUPS],
        "commands": flags(cli._parser(), "isoflop"),
    }
    write_json("names.json", names)


def write_inputs(checkout):
    from tests import made_up, made_up_crawl

    here = pathlib.Path()
    shutil.copytree(HERE / "own", here, dirs_exist_ok=True)
    shutil.copytree(checkout / "examples", "examples", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(checkout / "tests/tiny_model.gin", here)
    made_up.write_corpus(here / "corpus")
    made_up.write_benchmarks(here / "data")
    made_up_crawl.write_wet(here / "crawl/00.warc.wet.gz", made_up_crawl.pages(100))
    (here / "bad_words.txt").write_text("cruel horse\n")
    chance = random.Random(2)
    sentences = [" ".join(made_up.sentence(chance)[0]) + "\n" for _ in range(40)]
    (here / "sentences.txt").write_text("".join(sentences))


def import_random_bert():
    import torch
    import transformers

    words = sorted(set(pathlib.Path("sentences.txt").read_text().split()))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, "##s", "zoe", "'"]
    config = transformers.BertConfig(
        vocab_size=len(pieces), hidden_size=16, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=16, max_position_embeddings=32, initializer_range=0.5,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained("bert")
    transformers.BertTokenizer({p: n for n, p in enumerate(pieces)}).save_pretrained("bert")
    isoflop("import", "bert", "--output=imported")
    shutil.rmtree("bert")


def run_and_stop(command, folder, step):
    """Stops, as SIGTERM does, after `step` of the run whose folder starts with `folder`."""
    from isoflop.training import stopping
    from isoflop.training.trainer import _Books

    expect = _Books.expect

    def expect_and_stop(books, *arguments):
        expect(books, *arguments)
        books.settle()
        if str(books._folder).startswith(folder) and books.step == step:
            stopping.request()

    with mock.patch.object(_Books, "expect", expect_and_stop):
        uses.run(lambda *words: isoflop(*words, status=143), command)


def store():
    for command in (
        "vocab corpus --size=440 --output=words.model",
        "prepare corpus --gin.VOCABULARY=words.model --output=stores/corpus",
        "prepare glue_sst2 --gin.DATA_DIR=data --gin.VOCABULARY=words.model --output=stores/sst2",
        uses.CLEAN,
        f"{uses.PRETRAIN} --gin_file=objectives/rtd.gin --gin_file=models/styles/bert.gin "
        "--gin.CORPUS=corpus --gin.MODEL_DIR=runs/rtd",
        f"{uses.FINETUNE} --gin.MODEL_DIR=runs/tuned",
    ):
        uses.run(isoflop, command)
    # Odd steps, so that each checkpoint also carries a step that is not yet logged.
    for folder, command in uses.UNFINISHED.items():
        run_and_stop(f"{command} --gin.MODEL_DIR={folder}", folder, 13 if "tuned" in folder else 5)
    run_and_stop(uses.STUDY, "study/pretrain/mlm-8e7", 15)
    import_random_bert()


def pack(private):
    """Fails if a file holds any of the `private` strings. The archive has no owners or times."""

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    # The one edit to what the release wrote: Orbax notes an absolute path here, and never reads it.
    for mark in pathlib.Path().rglob("commit_success.txt"):
        mark.write_text(mark.read_text().replace(os.getcwd(), "/stored"))
    with tarfile.open(HERE / "stored.tar.xz", "w:xz", preset=9) as archive:
        for file in sorted(filter(pathlib.Path.is_file, pathlib.Path().rglob("*"))):
            content = (gzip.decompress if file.suffix == ".gz" else bytes)(file.read_bytes())
            assert not [word for word in private if word.encode() in content], file
            archive.add(file, filter=anonymous)


def record(scratch):
    expected = {}
    for use in (*uses.QUICK, *uses.SLOW, uses.resume_study):
        with tarfile.open(HERE / "stored.tar.xz") as archive:
            archive.extractall(scratch / use.__name__, filter="data")
        with contextlib.chdir(scratch / use.__name__):
            expected[use.__name__] = use(isoflop)
    write_json("expected.json", expected)


def main(checkout):
    head = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
    assert head.startswith(COMMIT), f"{checkout} is not a checkout of {COMMIT}."
    sys.path.insert(0, str(checkout))
    sys.dont_write_bytecode = True
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(
            ISOFLOP_CACHE_DIR=f"{scratch}/cache", JAX_PLATFORMS="cpu", HF_HUB_OFFLINE="1",
            PYTHONPATH=str(checkout),
        )  # fmt: skip
        freeze_programs(checkout)
        freeze_names(checkout)
        os.mkdir(f"{scratch}/stored")
        with contextlib.chdir(f"{scratch}/stored"):
            write_inputs(checkout)
            store()
            folders = (scratch, checkout, HERE, sys.prefix, pathlib.Path.home())
            names = (socket.gethostname(), getpass.getuser())  # Short ones turn up by chance.
            pack([*map(str, folders), *(name for name in names if len(name) > 4)])
        record(pathlib.Path(scratch))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]).resolve())
