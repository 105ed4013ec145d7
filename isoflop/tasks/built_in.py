"""The data sets that come with isoflop, by name."""

from typing import Any

from isoflop.tasks.benchmarks import (
    corpora,
    glue,
    movie_reviews,
    reading,
    star,
    super_glue,
    universal_dependencies,
    writing,
)
from isoflop.tasks.correction import datasets as correction

BUILT_IN: dict[str, Any] = {
    dataset.declaration.name: dataset
    for dataset in (
        corpora.C4,
        corpora.Wikipedia,
        *glue.TASKS,
        *super_glue.TASKS,
        reading.Squad1,
        reading.Squad2,
        reading.Race,
        writing.EnglishGerman,
        writing.EnglishFrench,
        writing.EnglishRomanian,
        writing.CnnDailyMail,
        universal_dependencies.UdPos,
        star.StarBlind,
        star.StarGraph,
        correction.Conll14,
        correction.Jfleg,
        correction.Synthetic,
        movie_reviews.ImdbReviews,
        movie_reviews.RottenTomatoes,
        movie_reviews.MissingWords,
        movie_reviews.SwappedWords,
        movie_reviews.SwappedSentences,
    )
}
# As in T5, WNLI is neither trained on nor averaged.
GROUPS = {
    "glue": [t.declaration.name for t in glue.TASKS if t not in (glue.Mnli, glue.Wnli)],
    "super_glue": [task.declaration.name for task in super_glue.TASKS],
}
