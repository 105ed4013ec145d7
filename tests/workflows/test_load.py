"""What a loaded model does with text. tests/interop holds the same to Transformers."""

import json
import shutil

import numpy as np
import pytest

import isoflop as package
from isoflop import objectives
from tests import made_up, tiny

TEXTS = [*made_up.documents(5, seed=9), "", "é 中"]
NOUN, ADJECTIVE = made_up.WORDS["NOUN"][0], made_up.ADJECTIVES[0][0]


def test_an_embedding_depends_on_its_text_alone(mlm):
    together = mlm.embed(TEXTS, batch_size=4)
    assert (together.shape, together.dtype) == ((7, 32), np.float32)
    assert len({row.tobytes() for row in together}) == 7
    np.testing.assert_allclose(together[::-1], mlm.embed(TEXTS[::-1], batch_size=4), atol=1e-5)
    assert mlm.embed([]).shape == (0, 32)


def test_the_first_layers_input_is_the_embedding_table(mlm):
    table, ids = mlm.params["backbone"]["embeddings"]["tokens"]["embedding"], mlm.vocabulary.ids
    tokens = np.array([ids.cls, *mlm.vocabulary.encode([NOUN])[0], ids.sep])
    for pooling, expected in (("mean", table[tokens].mean(0)), ("last", table[ids.sep])):
        np.testing.assert_allclose(mlm.embed([NOUN], layer=0, pooling=pooling)[0], expected, 1e-5)


def test_a_masked_model_fills_and_writes_by_the_grammar(mlm):
    candidates = mlm.fill(f"the {ADJECTIVE} {NOUN} . [MASK] {ADJECTIVE} {NOUN} .", top_k=440)
    assert candidates[0].token.strip() in made_up.WORDS["DET"]
    probabilities = [candidate.probability for candidate in candidates]
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1, abs=0.01)

    prompt = f"the {ADJECTIVE} {NOUN} ."
    (written,) = mlm.generate([prompt], max_length=3)
    assert written.startswith(mlm.fill(f"{prompt} [MASK]")[0].token)


def test_text_after_a_mask_is_tokenised_as_after_a_word(vocabulary):
    for rest in (", then", " then", "."):
        word, whole = vocabulary.encode([NOUN, NOUN + rest])
        assert word + vocabulary.encode_after_word(rest) == whole


@pytest.mark.slow
def test_electra_fills_by_its_generator(corpus, tmp_path):
    objective = objectives.ReplacedTokenDetection(generator=objectives.Generator(width=1))
    settings = tiny.keywords(corpus) | {"steps": 600, "learning_rate": 0.05}
    model = package.pretrain(objective, output=tmp_path, **settings)
    best = model.fill(f"the {ADJECTIVE} {NOUN} . [MASK] {ADJECTIVE} {NOUN} .")[0]
    assert best.token.strip() in made_up.WORDS["DET"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.embed("A text."), "Give a list"),
        (lambda model: model.embed(["a"], layer=2), "from 0 to 1"),
        (lambda model: model.embed(["a"], max_length=2), "no room"),
        (lambda model: model.fill("No blank."), r"no \[MASK\]"),
        (lambda model: model.fill("[MASK] [MASK]"), "fill_each"),
        (lambda model: model.fill("[MASK]" + " a" * 600), "takes 510"),
        (lambda model: model.generate(["a"], decoding=package.Sampling()), "greedily"),
        (lambda model: model.predict(["a"]), "no task to answer"),
        (lambda model: package.load(f"{model.path}/absent"), "no checkpoint"),
    ],
)
def test_a_call_that_cannot_work_says_why(mlm, call, message):
    with pytest.raises(package.UserError, match=message):
        call(mlm)


def test_the_commands_give_what_python_does(isoflop, mlm, tmp_path):
    (file := tmp_path / "texts.txt").write_text("\n".join(TEXTS) + "\n")
    flags = [file, f"--checkpoint={mlm.path}", "--batch_size=4"]
    lines = [json.loads(line) for line in isoflop("embed", *flags).out.splitlines()]
    isoflop("embed", *flags, f"--output={tmp_path}/vectors.npy")
    expected = mlm.embed(TEXTS, batch_size=4).tolist()
    assert [line["inputs"] for line in lines] == TEXTS
    assert [line["embedding"] for line in lines] == expected
    assert np.load(tmp_path / "vectors.npy").tolist() == expected
    assert "is the input too" in isoflop("embed", *flags, f"--output={file}", status=2).err

    text = f"[MASK] {ADJECTIVE} [MASK] ."
    filled = json.loads(isoflop("fill", text, f"--checkpoint={mlm.path}", "--json").out)
    assert filled["masks"] == [[c._asdict() for c in each] for each in mlm.fill_each(text)]
    assert "(mask 2)" in isoflop("fill", text, f"--checkpoint={mlm.path}").out


def test_a_model_does_not_stand_for_a_folder_that_was_trained_on(mlm, corpus, tmp_path):
    model = package.load(shutil.copytree(mlm.path, tmp_path / "run"))
    later = shutil.copytree(model.checkpoint.folder, tmp_path / "run/checkpoints/999999")
    about = model.checkpoint.about | {"step": 999_999}
    (later / "about/metadata").write_text(json.dumps(about))
    with pytest.raises(package.UserError, match="Load it again"):
        package.evaluate(model, corpus=corpus)
