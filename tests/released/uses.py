"""What a user does with files that the release stored, and the numbers that come of it.

Each use takes a function that runs the command line, works in a folder that holds the unpacked
`stored.tar.xz`, and returns plain JSON values. `freeze.py` records what the release returns, and
`test_stored.py` compares today's code with that. Use only the public surface here.
"""

import csv
import filecmp
import gzip
import json
import pathlib
import shlex
import zlib

import numpy as np
import safetensors.numpy

PRETRAIN = "train --gin_file=model.gin --gin_file=runs/pretrain.gin --gin.TRAIN_STEPS=12"
FINETUNE = (
    "train --gin_file=runs/finetune.gin --gin.INITIAL_CHECKPOINT_PATH=runs/rtd "
    "--gin.MIXTURE_OR_TASK_NAME=stores/sst2 --gin.TASK_FEATURE_LENGTHS='{inputs: 24}' "
    "--gin.BATCH_SIZE=8 --gin.LEARNING_RATE=0.01 --gin.LOG_PERIOD=2 --gin.FineTuning.candidates=2 "
    "--gin.TRAIN_STEPS=24"
)
# The commands that were stopped, by the folder that each writes.
UNFINISHED = {
    "runs/spans": f"{PRETRAIN} --gin_file=objectives/span_corruption.gin --gin.CORPUS=clean "
    "--gin.DROPOUT_RATE=0.1",
    "runs/own_objective": f"{PRETRAIN} --gin_file=examples/new_objective/shuffled_tokens.gin "
    "--gin.CORPUS=stores/corpus",
    "runs/streamed": f"{PRETRAIN} --gin_file=objectives/span_corruption.gin --gin.STREAM=True "
    "--gin.MIXTURE_OR_TASK_MODULE=reversals --gin.MIXTURE_OR_TASK_NAME=reversals "
    "--gin.TASK_FEATURE_LENGTHS='{inputs: 24, targets: 24}' --gin.CHECKPOINT_PERIOD=4",
    "runs/half_tuned": FINETUNE,
}
STUDY = "compare --gin_file=study.gin --gin.MODEL_DIR=study"
CLEAN = "clean crawl --output=clean --bad_words=bad_words.txt --workers=1"
TEXTS = ["the warm river often follows a cook .", "Zoë's 7 naïve  horses…", "[MASK] <extra_id_0>"]


def run(isoflop, command, **expected):
    return isoflop(*shlex.split(command), **expected)


def read_json(file):
    return json.loads(pathlib.Path(file).read_text())


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def read_lines(file):
    return json_lines(pathlib.Path(file).read_text())


def mark_logs(folder):
    """Adds `"stored": true` to each logged step, which a step that is trained again loses.

    Starting over gives the same losses as resuming, so the losses alone cannot tell them apart.
    """
    for log in pathlib.Path(folder).rglob("metrics.jsonl"):
        log.write_text("".join(json.dumps(x | {"stored": True}) + "\n" for x in read_lines(log)))


def logged(folder):
    names = ("step", "stored", "tokens", "flops", "learning_rate", "loss", "gradient_norm")
    return [{name: x.get(name) for name in names} for x in read_lines(f"{folder}/metrics.jsonl")]


def resumed(isoflop, folder, command=None):
    mark_logs(folder)
    run(isoflop, command or f"{UNFINISHED[folder]} --gin.MODEL_DIR={folder}")
    return {"key": read_json(f"{folder}/run.json")["key"], "log": logged(folder)}


def scores(isoflop, flags):
    run(isoflop, f"eval {flags} --gin.EVAL_OUTPUT_DIR=scores")
    return read_json("scores/metrics.json")


def stored_tokens(folder, field):
    """A token store's records, read as docs/formats.md describes them."""
    records = []
    for shard in sorted(pathlib.Path(folder).glob(f"*.{field}.npy")):
        values, starts = np.load(shard), np.load(shard.with_suffix(".offsets.npy"))
        records += [record.tolist() for record in np.split(values, starts[1:]) if len(record)]
    return records


def results(folder):
    with open(f"{folder}/results.csv") as file:
        rows = list(csv.DictReader(file))
    numbers = ("budget", "pretrain_flops", "value", "example_error", "examples")
    keys = ("arm", "task", "metric", "status", "pretrain_run", "finetune_run")
    merged_by = ("arm_key", "corpus_key", "vocabulary_key", "protocol_key")
    return [
        {name: row[name] for name in (*keys, *merged_by)} | {n: float(row[n]) for n in numbers}
        for row in rows
    ]


def resume_pretraining(isoflop):
    """Adafactor, dropout and an encoder-decoder, on the cleaned corpus."""
    return resumed(isoflop, "runs/spans")


def resume_by_the_stored_config(isoflop):
    return resumed(isoflop, "runs/spans", "train --gin_file=runs/spans/config.gin")


def resume_finetuning(isoflop):
    """AdamW, on a task's token store. The first candidate for the best step is the release's."""
    run_ = resumed(isoflop, "runs/half_tuned")
    return run_ | {"best": read_json("runs/half_tuned/best.json")}


def resume_and_score_own_objective(isoflop):
    """On a corpus's token store."""
    run_ = resumed(isoflop, "runs/own_objective")
    flags = "--gin.CHECKPOINT_PATH=runs/own_objective --gin_bindings='import shuffled_tokens'"
    return run_ | {"scores": scores(isoflop, f"{flags} --gin.CORPUS=stores/corpus")}


def resume_streamed_task(isoflop):
    return resumed(isoflop, "runs/streamed")


def score_pretrained(isoflop):
    return scores(isoflop, "--gin.CHECKPOINT_PATH=runs/rtd --gin.CORPUS=corpus")


def score_finetuned(isoflop):
    task = "--gin.MIXTURE_OR_TASK_NAME=glue_sst2 --gin.DATA_DIR=data"
    return {
        "scores": scores(isoflop, f"--gin.CHECKPOINT_PATH=runs/tuned {task}"),
        "predictions": [x["prediction"] for x in read_lines("scores/glue_sst2.predictions.jsonl")],
    }


def infer_with_imported(isoflop):
    answers = json_lines(run(isoflop, "infer sentences.txt --checkpoint=imported").out)
    return [answer["prediction"] for answer in answers]


def export_imported(isoflop):
    run(isoflop, "export imported --format=transformers --output=exported")
    tensors = safetensors.numpy.load_file("exported/model.safetensors")
    return {name: zlib.crc32(tensors[name].tobytes()) for name in sorted(tensors)}


def train_vocabulary_again(isoflop):
    """A run that names no VOCABULARY trains its own again to resume, if the cache is gone."""
    run(isoflop, "vocab corpus --size=440 --output=again.model")
    return filecmp.cmp("again.model", "words.model", shallow=False)


def tokenise(isoflop):
    pathlib.Path("texts.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in TEXTS))
    ids = {}
    for vocabulary in ("words.model", "runs/rtd", "imported"):
        output = f"tokens/{vocabulary}"
        run(isoflop, f"prepare texts.jsonl --gin.VOCABULARY={vocabulary} --output={output}")
        ids[vocabulary] = stored_tokens(f"{output}/train", "tokens")
    return ids


def prepare_again(isoflop):
    """A store's fingerprint is in the key of every job that reads it."""
    fingerprints = {}
    for data in ("corpus", "clean", "glue_sst2 --gin.DATA_DIR=data"):
        output = pathlib.Path("again", data.split()[0])
        run(isoflop, f"prepare {data} --gin.VOCABULARY=words.model --output={output}")
        for manifest in sorted(output.glob("*/manifest.json")):
            fingerprints[manifest.parent.as_posix()] = read_json(manifest)["fingerprint"]
    return fingerprints


def measure_cleaned_corpus(isoflop):
    return json.loads(run(isoflop, "stats clean --gin.VOCABULARY=words.model --json").out)


def clean_again(isoflop):
    run(isoflop, CLEAN.replace("=clean", "=again"))
    stored, again = (
        [gzip.decompress(shard.read_bytes()) for shard in sorted(pathlib.Path(name).glob("*.gz"))]
        for name in ("clean", "again")
    )
    return {"same_pages": again == stored, "kept": read_json("again/stats.json")["kept"]}


def report_unfinished_study(isoflop):
    run(isoflop, "report study")
    return read_json("study/summary.json")


def resume_study(isoflop):
    """The search and the larger budget's trunk are finished, and the last branch is under way."""
    mark_logs("study")
    run(isoflop, STUDY)
    jobs = sorted(log.parent for log in pathlib.Path("study").rglob("metrics.jsonl"))
    return {
        "jobs": [job.as_posix() for job in jobs],
        "logs": {job.as_posix(): logged(job) for job in jobs},
        "results": results("study"),
        "summary": read_json("study/summary.json"),
    }


QUICK = (
    resume_pretraining, score_finetuned, infer_with_imported, export_imported, tokenise,
    train_vocabulary_again, prepare_again, measure_cleaned_corpus, clean_again,
    report_unfinished_study,
)  # fmt: skip
SLOW = (
    resume_by_the_stored_config, resume_finetuning, resume_and_score_own_objective,
    resume_streamed_task, score_pretrained,
)  # fmt: skip
