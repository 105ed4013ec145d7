"""A released tagger of entities, against Transformers and seqeval."""

import json

import pytest
import seqeval.metrics

from isoflop.data.readers import text_files
from tests.interop.peers import torch, transformers

pytestmark = pytest.mark.peers

NAME = "dslim/bert-base-NER"


@pytest.mark.parametrize("count", [60, pytest.param(2077, marks=pytest.mark.exhaustive)])
def test_bert_base_ner_gets_transformers_predictions_and_seqevals_f1(
    isoflop, real, tmp_path, count
):
    isoflop("import", NAME, f"--output={tmp_path}/in")
    isoflop(
        "eval", f"--gin.CHECKPOINT_PATH={tmp_path}/in", "--gin.MIXTURE_OR_TASK_NAME=uner_en",
        f"--gin.DATA_DIR={real}/data", f"--gin.EVAL_OUTPUT_DIR={tmp_path}/out", "--gin.SPLIT=test",
        f"--gin.MAX_EXAMPLES={count}", "--gin.BATCH_SIZE=12",
    )  # fmt: skip
    lines = (tmp_path / "out/uner_en.predictions.jsonl").read_text().splitlines()

    (file,) = (real / "data/uner").glob("en_ewt-ud-test.iob2*")
    text = "\n".join(line for _, line in text_files.read_lines(file) if line[:1] != "#")
    sentences = [[row.split("\t") for row in one.split("\n")] for one in text.split("\n\n")[:count]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForTokenClassification.from_pretrained(NAME)
    targets, expected = [[row[2] for row in one if row[1:]] for one in sentences], []
    words = [[row[1] for row in one if row[1:]] for one in sentences]
    for some in (words[start : start + 12] for start in range(0, count, 12)):
        batch = tokenizer(some, is_split_into_words=True, padding=True, return_tensors="pt")
        with torch.no_grad():
            best = model(**batch).logits.argmax(-1).tolist()
        for n, sentence in enumerate(some):
            firsts = map(batch.word_ids(n).index, range(len(sentence)))
            expected.append([model.config.id2label[best[n][place]] for place in firsts])

    assert [json.loads(line)["prediction"] for line in lines] == expected
    f1 = json.loads((tmp_path / "out/metrics.json").read_text())["uner_en"]["f1"]
    print(f"F1 {f1:.4f} on {len(lines)} sentences")
    assert 30 < f1 == pytest.approx(100 * seqeval.metrics.f1_score(targets, expected))
