"""Accelerators' published specifications: dense bfloat16 FLOPs a second, and memory."""

import re
from typing import NamedTuple

import jax

from isoflop.errors import UserError, suggest

GIB = 2**30


class Accelerator(NamedTuple):
    """One device. `kind` is a pattern for JAX's `device_kind`, and `memory` is in bytes."""

    kind: str
    peak_flops: float | None
    memory: int


KNOWN = {
    "a100-40gb": Accelerator(r"A100.*40GB", 312e12, 40 * GIB),
    "a100": Accelerator(r"A100", 312e12, 80 * GIB),
    "h100-pcie": Accelerator(r"H100 PCIe", 756e12, 80 * GIB),
    "h100": Accelerator(r"H100.*HBM3", 989e12, 80 * GIB),
    "h200": Accelerator(r"\bH200$", 989e12, 140 * GIB),
    "tpu-v4": Accelerator(r"TPU v4$", 275e12, 32 * GIB),
    "tpu-v5e": Accelerator(r"TPU v5(e| lite)", 197e12, 16 * GIB),
    "tpu-v5p": Accelerator(r"TPU v5p?$", 459e12, 95 * GIB),
    "tpu-v6e": Accelerator(r"TPU v6(e| lite)", 918e12, 32 * GIB),
}


def named(name: str) -> Accelerator:
    if name.lower() not in KNOWN:
        raise UserError(
            f"There is no accelerator {name}.{suggest(name, KNOWN)} These are known: "
            f"{', '.join(KNOWN)}."
        )
    return KNOWN[name.lower()]


def of_kind(device_kind: str) -> Accelerator | None:
    if "MIG" in device_kind:  # A slice of a GPU has neither its speed nor its memory.
        return None
    return next((one for one in KNOWN.values() if re.search(one.kind, device_kind)), None)


def present() -> Accelerator | None:
    """This host's kind of device, or None for a CPU.

    One that is not in the table has no known peak, and as much memory as it lets JAX use.
    """
    device = jax.local_devices()[0]
    if known := of_kind(device.device_kind):
        return known
    memory = (device.memory_stats() or {}).get("bytes_limit")
    return Accelerator(re.escape(device.device_kind), None, memory) if memory else None
