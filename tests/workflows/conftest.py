import pytest

import isoflop
from isoflop import objectives
from tests import tiny


@pytest.fixture(scope="session")
def mlm(corpus, tmp_path_factory):
    """Trained for long enough to know the made-up grammar."""
    output = tmp_path_factory.mktemp("mlm")
    settings = tiny.keywords(corpus) | {"steps": 600, "learning_rate": 0.05}
    return isoflop.pretrain(objectives.MaskedLanguageModel(), output=output, **settings)
