"""Fine-tunes one released BERT with one recipe, here and in Transformers, and compares scores.

python -m benchmarks.finetuning DATA_DIR OUTPUT [--only isoflop | transformers] [--seeds N]
"""

import argparse
import json
import pathlib
import statistics

from isoflop.cli import main as cli
from isoflop.cli import terminal

MODEL = "google/bert_uncased_L-2_H-128_A-2"
STEPS, RATE = 300, 3e-4
# For each task: rows a batch, their length, the metric, and how many examples are scored.
TASKS = {
    "glue_sst2": (32, 64, "accuracy", 872),
    "glue_mrpc": (32, 96, "accuracy", 408),
    "glue_stsb": (32, 64, "spearman", 1500),
    "squad_v1": (16, 192, "f1", 1000),
}


def ours(task: str, seed: int, data: pathlib.Path, output: pathlib.Path) -> float:
    """Transformers' usual recipe: no layer-wise decay, no swapped pairs, and BERT's span head."""
    size, length, metric, examples = TASKS[task]
    start, tuned = output / "imported", output / f"{task}-{seed}"
    named = [f"--gin.MIXTURE_OR_TASK_NAME={task}", f"--gin.DATA_DIR={data}"]
    commands = [
        ["import", MODEL, f"--output={start}"],
        [
            "train", "--gin_file=runs/finetune.gin", *named, f"--gin.MODEL_DIR={tuned}",
            f"--gin.INITIAL_CHECKPOINT_PATH={start}", f"--gin.RANDOM_SEED={seed}",
            f"--gin.TRAIN_STEPS={STEPS}", f"--gin.LEARNING_RATE={RATE}", f"--gin.BATCH_SIZE={size}",
            f"--gin.TASK_FEATURE_LENGTHS={{'inputs': {length}}}", "--gin.AdamW.layer_decay=1",
            "--gin.AdamW.bias_correction=True", "--gin.FineTuning.swap_pairs=False",
            "--gin.FineTuning.joint_spans=False",
        ],
        [
            "eval", *named, f"--gin.CHECKPOINT_PATH={tuned}", f"--gin.EVAL_OUTPUT_DIR={tuned}",
            f"--gin.MAX_EXAMPLES={examples}",
        ],
    ]  # fmt: skip
    for command in commands[start.exists() :]:
        if status := cli.run(command):
            raise SystemExit(status)
    return json.loads((tuned / "metrics.json").read_text())[task][metric]


def theirs(task: str, seed: int, data: pathlib.Path, output: pathlib.Path) -> float:
    from benchmarks import transformers_finetuning

    return transformers_finetuning.score(MODEL, task, seed, str(data), STEPS, RATE, *TASKS[task])


def main() -> None:
    sides = {"isoflop": ours, "transformers": theirs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("output", type=pathlib.Path, help="finished scores here are kept")
    parser.add_argument("--only", choices=sides)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)

    chosen = [arguments.only] if arguments.only else list(sides)
    scores: dict[tuple[str, str], list[float]] = {}
    for seed in range(arguments.seeds):
        for task, side in ((task, side) for task in TASKS for side in chosen):
            file = arguments.output / f"{side}-{task}-{seed}.json"
            if not file.exists():
                file.write_text(str(sides[side](task, seed, arguments.data, arguments.output)))
            scores.setdefault((task, side), []).append(float(file.read_text()))
    terminal.print_table(
        f"{MODEL}: the mean, and each seed",
        ("task", "library", "mean", "seeds"),
        [
            (*key, f"{statistics.mean(each):.1f}", ", ".join(f"{score:.1f}" for score in each))
            for key, each in scores.items()
        ],
    )


if __name__ == "__main__":
    main()
