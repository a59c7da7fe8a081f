"""`ternq-iree devices`: what this machine can run, and every architecture that can be compiled for."""

import argparse

from ternq_iree.devices import DEVICES, TARGETS
from ternq_iree.runtime import detect
from ternq_iree.tables import format_table


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> None:
    best = detect.resolve_device(None, None).target
    print(format_table(("target", "arch", "device"), [_present(target, best) for target in TARGETS]))
    rows = [(row.target, row.arch, row.summary, "measured" if row.measured else "never measured") for row in DEVICES]
    print("\nArchitectures:", format_table(("target", "arch", "for", "tilings"), rows), sep="\n")


def _present(target: str, best: str) -> tuple[str, str, str]:
    found = detect.probe(target)
    if isinstance(found, str):
        return target, "-", f"none: {found}"
    return target, found.device.arch, found.name + " (the default)" * (target == best)
