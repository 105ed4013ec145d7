"""A study's ledger.json: what each of its jobs spent."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from etils import epath

from isoflop import storage
from isoflop.errors import UserError

FORMAT_VERSION = 1
FILE_NAME = "ledger.json"

# The last is jobs in the folder that the current config no longer has.
Stage = Literal["pretraining", "search", "fine-tuning", "scoring", "earlier configs"]


@dataclasses.dataclass(frozen=True)
class Entry:
    """What one job spent in one stage."""

    job: str
    stage: Stage
    flops: float
    device_hours: float
    device: str


@dataclasses.dataclass(frozen=True)
class Ledger:
    """A study's spending. Work that several runs share, such as a trunk, is entered once.

    Attributes:
        history: each pretraining run's device-hours, with the part of the trunk that led up to it.
        watts: the power of one device, if the user gave it.
    """

    entries: Sequence[Entry]
    history: Mapping[str, float]
    watts: float | None = None

    @classmethod
    def read(cls, folder: epath.Path) -> "Ledger":
        """Returns the folder's ledger, or an empty one if it has none."""
        if not (file := folder / FILE_NAME).exists():
            return cls([], {})
        saved = storage.read_versioned(file, FORMAT_VERSION)
        try:
            return cls([Entry(**e) for e in saved["entries"]], saved["history"], saved["watts"])
        except (KeyError, TypeError) as error:
            raise UserError(
                f"{file} is damaged ({error!r}). Delete it, and `compare` mends it."
            ) from None

    def write(self, folder: epath.Path) -> None:
        head = {"format_version": FORMAT_VERSION, "totals": totals([self])}
        storage.write_json(folder / FILE_NAME, head | dataclasses.asdict(self))


def totals(ledgers: Sequence[Ledger]) -> dict[str, dict[str, Any]]:
    """Returns FLOPs, device-hours, kWh and devices for each stage with entries, and as "total".

    kWh is None unless the power of every device is known.
    """
    entries = [(entry, ledger.watts) for ledger in ledgers for entry in ledger.entries]
    stages = {stage: [e for e in entries if e[0].stage == stage] for stage in get_args(Stage)}
    return {
        stage: {
            "flops": sum(entry.flops for entry, _ in its),
            "device_hours": sum(entry.device_hours for entry, _ in its),
            "kwh": sum(entry.device_hours * (watts or 0) / 1000 for entry, watts in its)
            if all(watts for _, watts in its)
            else None,
            "devices": sorted({entry.device for entry, _ in its}),
        }
        for stage, its in (stages | {"total": entries}).items()
        if its
    }
