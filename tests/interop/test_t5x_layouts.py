"""What T5X's restore needs of an export, and the layouts in which T5X has saved checkpoints."""

import dataclasses
import shutil

import jax
import ml_dtypes
import numpy as np
import optax
import pytest
import tensorstore
from etils import epath
from flax import serialization, traverse_util

from isoflop.interop import t5x, t5x_files
from isoflop.interop.portable import Portable
from isoflop.training.checkpointing.checkpoints import Checkpoint
from tests.interop.test_files_in_and_out import SEQ2SEQ, SpanCorruption, saved


def index_of(step):
    index = serialization.msgpack_restore((step / "checkpoint").read_bytes())
    return traverse_util.flatten_dict(index, is_leaf=lambda _, node: "driver" in node, sep="/")


def read(step, entry):
    if isinstance(entry, np.ndarray):
        return entry
    kvstore = {"driver": "file", "path": f"{step}/{entry['kvstore']['path']}"}
    return tensorstore.open(entry | {"kvstore": kvstore}).result().read().result()


@pytest.mark.parametrize("version", ["t5_1_0", "t5_1_1"])
def test_an_exports_index_is_t5xs_own_with_its_optimiser_state(real, tmp_path, version):
    reference = epath.Path(real / "reference/t5x" / version / "legacy/checkpoint_5")
    t5x.write_model(epath.Path(tmp_path), t5x.read_model(reference))
    expected = index_of(reference) | {"optimizer/state/step": np.int32(0)}
    np.testing.assert_equal(index_of(tmp_path / "checkpoint_0"), expected)


def test_an_export_has_the_state_of_a_new_adafactor(tmp_path):
    shapes = [(128, 256), (300, 128), (128, 128), (127, 500), (200,), (1,)]
    weights = {f"layer_{n}/kernel": np.ones(shape, "f4") for n, shape in enumerate(shapes)}
    step = tmp_path / "checkpoint_0"
    t5x_files.write_tensors(epath.Path(step), weights.items())
    index, state = index_of(step), optax.scale_by_factored_rms().init(weights)
    for name in weights:
        slots = {slot: getattr(state, slot)[name] for slot in ("v", "v_row", "v_col")}
        for slot, expected in (slots | {"m": np.zeros(1, "f4")}).items():
            found = read(step, index[f"optimizer/state/param_states/{name}/{slot}"])
            np.testing.assert_array_equal(found, np.asarray(expected), strict=True)


@pytest.fixture(scope="module")
def weights(vocabulary, tmp_path_factory):
    """A model's weights by T5X's names, which bfloat16 holds exactly."""
    folder = tmp_path_factory.mktemp("t5x")
    model = dataclasses.replace(SEQ2SEQ, relative_bias_scale=1)
    source = Portable.of(Checkpoint.find(saved(folder, SpanCorruption(), model, vocabulary)))
    named = dict(t5x.naming(gated=False).write(source.params))
    return jax.tree.map(lambda array: array.astype(ml_dtypes.bfloat16).astype("f4"), named)


def write(file, leaves, **outer):
    tree = {"target": traverse_util.unflatten_dict(leaves, sep="/"), "state": {"step": 7}}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(
        serialization.msgpack_serialize(outer | {"optimizer": tree} if outer else tree)
    )


def zarr(kvstore, array):
    spec = {"driver": "zarr", "kvstore": kvstore}
    made = tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result()
    made.write(array).result()


def one_file(step, weights):
    write(step, weights)


def in_a_bucket_before_2022(step, weights, version=3, stored=lambda array: array):
    bucket, leaves = {"driver": "gcs", "bucket": "t5x-dummy-bucket"}, {}
    for name, array in weights.items():
        path = f"target.{name.replace('/', '.')}"
        zarr(f"file://{step}/{path}/", stored(array))
        leaves[name] = {"driver": "zarr", "kvstore": bucket, "path": path}
    write(step / "checkpoint", leaves, version=version)


def version_2(step, weights):
    in_a_bucket_before_2022(step, weights, 2, lambda a: a.astype(ml_dtypes.bfloat16).view("u2"))


def orbax_with_an_index(step, weights, ocdbt=False):
    leaves = dict(weights)
    for name in [name for name, array in weights.items() if array.ndim > 1]:
        path, state = f"target.{name.replace('/', '.')}", f"file://{step}/state/"
        inside = {"driver": "ocdbt", "base": state, "path": f"{path}/"}
        zarr(inside if ocdbt else f"{state}{path}/", weights[name])
        leaves[name] = f"PLACEHOLDER://{path}"
    write(step / "state/checkpoint", leaves)


def ocdbt_with_an_index(step, weights):
    orbax_with_an_index(step, weights, ocdbt=True)


@pytest.mark.parametrize(
    "layout",
    [one_file, in_a_bucket_before_2022, version_2, orbax_with_an_index, ocdbt_with_an_index],
)
def test_older_layouts_import(isoflop, weights, tmp_path, layout):
    layout(tmp_path / "run/checkpoint_7", weights)
    (tmp_path / "run/checkpoint_8").mkdir()  # Not the one that is named.
    isoflop("import", tmp_path / "run/checkpoint_7", f"--output={tmp_path}/ours")
    params = Checkpoint.find(tmp_path / "ours").all_params()
    np.testing.assert_equal(dict(t5x.naming(gated=False).write(params)), weights)
    shutil.rmtree(tmp_path / "run/checkpoint_8")
    assert t5x_files.find_step(epath.Path(tmp_path / "run")).name == "checkpoint_7"


def test_other_layouts_are_named(isoflop, tmp_path):
    flags = "import", tmp_path / "run", f"--output={tmp_path}/ours"
    write(tmp_path / "run/checkpoint", {"encoder/encoder/mlp/wo/kernel": np.ones((4, 2, 3))})
    assert "scalable_t5" in isoflop(*flags, status=2).err
    (tmp_path / "run/checkpoint").write_text('model_checkpoint_path: "model.ckpt-0"')
    (tmp_path / "run/model.ckpt-0.index").touch()
    assert "Mesh TensorFlow" in isoflop(*flags, status=2).err
