import os
import sys

import pytest

from isoflop.tasks.catalog import Catalog
from isoflop.tasks.seqio import tensorflow_devices

# TensorFlow claims the devices that it can see when it first computes, and a TPU as it loads.
TENSORFLOW = """
import os
import types

visible = {"GPU"} | ({"TPU"} if os.environ.get("TPU_LOAD_LIBRARY") != "0" else set())
claimed = visible & {"TPU"}
config = types.SimpleNamespace(set_visible_devices=lambda devices, kind: visible.discard(kind))


def constant(value):
    claimed.update(visible)
"""


@pytest.mark.parametrize(
    "naming", ["--gin.MIXTURE_OR_TASK_MODULE=eager", "--gin_bindings=import eager", "from Python"]
)
def test_a_users_module_cannot_claim_an_accelerator(
    isoflop, tmp_path, monkeypatch, own_modules, naming
):
    (tmp_path / "tensorflow.py").write_text(TENSORFLOW)
    (tmp_path / "eager.py").write_text("import tensorflow as tf\n\nTABLE = tf.constant(1)\n")
    monkeypatch.delenv("TPU_LOAD_LIBRARY", raising=False)
    with pytest.MonkeyPatch.context() as modules:
        for name in ("tensorflow", "seqio"):  # Other tests may have imported the real ones.
            modules.setitem(sys.modules, name, None)
            del sys.modules[name]
        isoflop("tasks")
        assert "tensorflow" not in sys.modules
        if naming == "from Python":
            sys.meta_path.remove(tensorflow_devices._FINDER)  # The command line put it there.
            Catalog(modules=["eager"]).user_tasks()
        else:
            isoflop("tasks", naming)
        assert sys.modules["eager"].tf.claimed == set()
    assert "TPU_LOAD_LIBRARY" not in os.environ
