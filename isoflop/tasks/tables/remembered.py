"""What a checkpoint knows of the tables that it was trained on."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from isoflop.data.dataset import labelled
from isoflop.data.readers.tables import normal
from isoflop.data.store import TokenStore
from isoflop.tasks.tables.columns import PAIR_FIELDS, Columns
from isoflop.tasks.tables.labels import is_a_mark

_NOTHING = Columns()


def record_of(stores: Iterable[TokenStore]) -> dict[str, Any]:
    """Returns what a checkpoint's `about` holds as "columns", given its training sets."""
    return {store.about["name"]: store.about.get("columns") or {} for store in stores}


@dataclasses.dataclass(frozen=True)
class Remembered:
    """`by_task` has the Columns of each task in the run. One that is no table has none set.

    Attributes:
        has_head: its classes are fixed, so their names and order hold for any other table.
        otherwise: for a table that none of `by_task` fits.
    """

    by_task: Mapping[str, Columns] = dataclasses.field(default_factory=dict)
    has_head: bool = False
    otherwise: Columns = _NOTHING

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> "Remembered":
        """Reads a checkpoint's `about`."""
        classes = about["objective"].get("labels") or ()
        if "columns" in about:
            by_task = {name: Columns(**fields) for name, fields in about["columns"].items()}
            return cls(by_task, bool(classes))
        if "imported_from" in about.get("provenance", {}):
            return cls()
        # Version 0.1.0 read no names of classes, and took -1 and NA for classes.
        names = () if not classes or any(map(str.isdigit, classes)) else None
        marks = () if any(map(is_a_mark, classes)) else None
        return cls(otherwise=Columns(names=names, unlabelled=marks))

    def column_names(self) -> list[str | None]:
        return [name for one in self.by_task.values() for name in (*(one.text or ()), one.label)]

    def for_table(self, task: str | None, present: Iterable[str]) -> Columns:
        """Returns the settings of the task by this name or else of the only one that fits.

        A task fits if its texts are among the `present` columns. Its label is kept if it is too.
        """
        names = set(map(normal, present))
        fitting = {
            name: one
            for name, one in self.by_task.items()
            if one.text and names.issuperset(map(normal, one.text))
        }
        if task in fitting:
            found = fitting[task]
        elif len(self.by_task) == 1 == len(fitting):
            (found,) = fitting.values()
            if not self.has_head:  # A model that writes may be scored on any task.
                found = Columns(found.text, found.label, prefix=found.prefix)
        elif len({one.text for one in fitting.values()}) == 1:
            found = Columns(next(iter(fitting.values())).text)
        else:
            return self.otherwise
        return found if normal(found.label) in names else dataclasses.replace(found, label=None)

    @property
    def only(self) -> Columns:
        """The settings of the run's task, if it had just one."""
        return next(iter(self.by_task.values())) if len(self.by_task) == 1 else _NOTHING

    def written(self, texts: str | tuple[str, ...]) -> str | tuple[str, ...]:
        """Returns an input as a model that writes read its table's rows: prefixed, a pair named."""
        prefix = self.only.prefix or ""
        if isinstance(texts, str):
            return texts if texts.startswith(prefix) else labelled(prefix, {}, [texts])
        if len(texts) == len(self.only.text or ()) == 2:
            return labelled(prefix, dict(zip(PAIR_FIELDS, texts, strict=True)))
        return texts
