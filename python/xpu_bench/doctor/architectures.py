"""Which of the offline compiler's target names cover which Intel GPU."""

from collections.abc import Iterable

# By IP version, the GPU's own name first and then the aliases and families that include it.
TARGETS = {
    (12, 0): ("tgllp", "tgl", "xe-lp"),
    (12, 1): ("rkl", "xe-lp"),
    (12, 2): ("adl-s", "rpl-s", "xe-lp"),
    (12, 3): ("adl-p", "rpl-p", "xe-lp"),
    (12, 4): ("adl-n", "xe-lp"),
    (12, 10): ("dg1", "xe-lp"),
    (12, 55): ("dg2-g10", "acm-g10", "ats-m150", "dg2", "xe-hpg"),
    (12, 56): ("dg2-g11", "acm-g11", "ats-m75", "dg2", "xe-hpg"),
    (12, 57): ("dg2-g12", "acm-g12", "dg2", "xe-hpg"),
    (12, 60): ("pvc", "xe-hpc"),
    (12, 61): ("pvc-vg", "xe-hpc-vg"),
    (12, 70): ("mtl-u", "mtl-s", "arl-u", "arl-s", "mtl", "xe-lpg"),
    (12, 71): ("mtl-h", "mtl-p", "mtl", "xe-lpg"),
    (12, 74): ("arl-h", "xe-lpgplus"),
    (20, 1): ("bmg-g21", "bmg", "xe2-hpg"),
    (20, 2): ("bmg-g31", "bmg", "xe2-hpg"),
    (20, 4): ("lnl-m", "lnl", "xe2-lpg"),
    (30, 0): ("ptl-h", "ptl", "xe3-lpg"),
    (30, 1): ("ptl-u", "ptl", "xe3-lpg"),
    (30, 3): ("wcl", "xe3-lpg"),
}


def target_names(architecture: int) -> tuple[str, ...]:
    """The names for a value of SYCL's `architecture` enumeration; none if it is unknown."""
    return TARGETS.get(_ip_version(architecture), ())


def is_among_names(architecture: int, targets: Iterable[str]) -> bool:
    return not set(target_names(architecture)).isdisjoint(targets)


def is_among_versions(architecture: int, versions: Iterable[str]) -> bool:
    """For IP versions such as "12.55.8"."""
    major, minor = _ip_version(architecture)
    return any(version.startswith(f"{major}.{minor}.") for version in versions)


def _ip_version(architecture: int) -> tuple[int, int]:
    return architecture >> 30, architecture >> 22 & 0xFF
