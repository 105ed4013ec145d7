import dataclasses
import importlib
import inspect
import json
import pkgutil

import cloudpickle
import gin
import pytest

from isoflop import objectives, registry, settings
from isoflop.errors import UserError
from isoflop.objectives import SpanCorruption, Spans
from isoflop.training.duration import Duration
from isoflop.training.optimizers import AdamW
from isoflop.training.run import Training
from isoflop.training.schedules import Constant
from tests import tiny

TRAINING = Training(
    batch_size=8, duration=Duration(steps=1000), optimizer=AdamW(), schedule=Constant(1)
)


def test_spelling_and_logging_are_no_part_of_a_fingerprint():
    respelt = dataclasses.replace(
        TRAINING, duration=Duration(steps=1e3), schedule=Constant(1.0), log_period=7
    )
    reseeded = dataclasses.replace(TRAINING, seed=1)
    assert (
        settings.fingerprint(respelt)
        == settings.fingerprint(TRAINING)
        != settings.fingerprint(reseeded)
    )


def test_a_setting_added_later_leaves_fingerprints_alone():
    before = dataclasses.make_dataclass("Example", [("rate", float)])
    after = dataclasses.make_dataclass("Example", [("rate", float), ("added", bool, False)])
    assert settings.fingerprint(before(0.1)) == settings.fingerprint(after(0.1))
    assert settings.fingerprint(before(0.1)) != settings.fingerprint(after(0.1, added=True))


def test_settings_are_rebuilt_from_their_description():
    for original in (TRAINING, SpanCorruption(0.3, Spans(anywhere=True))):
        assert settings.rebuild(settings.describe(original)) == original
    with pytest.raises(UserError, match=r"os\.system is not defined"):
        settings.rebuild({"type": "os.system"})


@pytest.mark.parametrize("wrong", ["8", 8.5, True, None, float("inf")])
def test_a_wrong_type_names_the_setting(wrong):
    with pytest.raises(UserError, match=r"Training\.batch_size must be a whole number"):
        dataclasses.replace(TRAINING, batch_size=wrong)


def defined(name, *fields, base=settings.Settings, **members):
    """A class as a notebook's cell would define it."""
    cls = dataclasses.make_dataclass(name, fields, bases=(base,), namespace=members, frozen=True)
    cls.__module__ = "__main__"
    return cls


@pytest.fixture(autouse=True)
def other_tests_see_no_class_defined_here(monkeypatch):
    importlib.import_module("isoflop.config.configurables")
    for module in pkgutil.walk_packages(objectives.__path__, "isoflop.objectives."):
        importlib.import_module(module.name)
    monkeypatch.setattr(settings, "_DEFINED", settings._DEFINED.copy())


def subclasses(cls):
    return {cls}.union(*map(subclasses, cls.__subclasses__()))


def test_stored_names_and_fields_and_defaults_stay_as_they_were_written():
    """Add new classes to stored_names.json. Changing an entry changes users' keys."""
    registry.import_classes()
    classes = {
        settings.stored_name(cls): cls
        for cls in subclasses(settings.Settings)
        if cls.__module__.startswith("isoflop.") and not inspect.isabstract(cls)
    }
    pinned = json.loads((tiny.ROOT / "tests" / "stored_names.json").read_text())
    for name, fields in pinned.items():
        now = {
            field.name: "no default"
            if field.default is dataclasses.MISSING
            else settings.describe(
                field.metadata.get("released", settings.as_released(field.default)), defaults=False
            )
            for field in dataclasses.fields(classes[name])
            if not field.metadata.get("incidental")
        }
        assert {field: now.get(field, "gone") for field in fields} == fields, name
        assert "no default" not in [now[field] for field in now.keys() - fields.keys()], name
    in_checkpoints = (objectives.Objective, objectives.Pattern)
    assert pinned.keys() >= {
        name for name, cls in classes.items() if issubclass(cls, in_checkpoints) and name[0] != "_"
    }


def test_a_renamed_class_keeps_its_key_and_opens_its_records():
    before = defined("Erasing", ("rate", float))(0.1)
    key, record = settings.fingerprint(before), settings.describe(before)
    renamed = defined("Deleting", ("rate", float), stored_name="Erasing")
    assert settings.fingerprint(renamed(0.1)) == key
    assert settings.rebuild(record) == renamed(0.1)
    assert settings.describe(defined("Child", base=renamed)(0.1))["type"] == "Child"


def test_the_newest_definition_wins_over_older_ones_and_gins_wrapper():
    first = defined("Edited")
    second = defined("Edited", base=first)
    assert type(settings.rebuild({"type": "Edited"})) is second
    third = defined("Editing", stored_name="Edited")
    with gin.unlock_config():
        wrapper = gin.external_configurable(third, module="test_settings")
    assert settings.stored_name(wrapper) == "Edited"
    assert type(settings.rebuild({"type": "Edited"})) is third


def test_a_class_that_arrives_twice_in_a_pickle_keeps_its_methods():
    sent = defined("Sent", base=Spans, room=lambda *_: "its own")()
    cloudpickle.loads(cloudpickle.dumps(sent))
    assert settings.rebuild(settings.describe(sent)).room() == "its own"


def test_a_users_class_does_not_displace_a_built_in_one():
    own = defined("Spans", ("gap", int, 1), base=Spans)
    assert type(settings.rebuild(settings.describe(Spans()))) is Spans
    assert type(settings.rebuild(settings.describe(own()))) is own


def test_a_users_class_that_would_pass_for_a_built_in_one_is_refused():
    twin = defined("Spans", base=Spans)
    with pytest.raises(UserError, match="Give your class another name"):
        settings.fingerprint(twin())
    with pytest.raises(UserError, match=r"__main__\.Spans and isoflop's own Spans"):
        settings.rebuild(settings.describe(Spans()))


def test_a_revised_default_gets_a_new_key_and_old_records_keep_their_meaning():
    @dataclasses.dataclass(frozen=True)
    class Cutter(settings.Settings):
        length: int = 4

    old_key, old_record = settings.fingerprint(Cutter(8)), settings.describe(Cutter(8))

    @dataclasses.dataclass(frozen=True)
    class Cutter(settings.Settings):
        length: int = 4
        side: str = settings.revised("longer", released="end")

    @dataclasses.dataclass(frozen=True)
    class Job(settings.Settings):
        cutter: Cutter = Cutter()

    assert settings.rebuild(old_record) == settings.as_released(Cutter(8)) == Cutter(8, "end")
    assert settings.fingerprint(Cutter(8, "end")) == old_key != settings.fingerprint(Cutter(8))
    assert settings.as_released(Cutter(side="start")) == Cutter(side="start")
    assert settings.describe(settings.as_released(Job()), defaults=False) == {"type": "Job"}
    assert settings.describe(Job(), defaults=False)["cutter"]["side"] == "longer"
