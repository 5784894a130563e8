"""Which of the offline compiler's target names cover which Intel GPU."""

# By IP version, the GPU's own name first and then the other targets whose binaries it runs.
TARGETS = {
    (12, 0): ("tgllp", "tgl", "xe-lp"),
    (12, 1): ("rkl", "xe-lp"),
    (12, 2): ("adl-s", "rpl-s", "xe-lp"),
    (12, 3): ("adl-p", "rpl-p", "xe-lp"),
    (12, 4): ("adl-n", "xe-lp"),
    (12, 10): ("dg1", "xe-lp"),
    (12, 55): ("dg2-g10", "acm-g10", "ats-m150", "dg2", "xe-hpg"),
    (12, 56): ("dg2-g11", "acm-g11", "ats-m75", "ats-m150", "dg2", "xe-hpg"),
    (12, 57): ("dg2-g12", "acm-g12", "ats-m150", "dg2", "xe-hpg"),
    (12, 60): ("pvc", "xe-hpc"),
    (12, 61): ("pvc-vg", "xe-hpc-vg"),
    (12, 70): ("mtl-u", "mtl-s", "arl-u", "arl-s", "mtl", "xe-lpg"),
    (12, 71): ("mtl-h", "mtl-p", "mtl-u", "mtl", "xe-lpg"),
    (12, 74): ("arl-h", "xe-lpgplus"),
    (20, 1): ("bmg-g21", "bmg", "xe2-hpg"),
    (20, 2): ("bmg-g31", "bmg-g21", "bmg", "xe2-hpg"),
    (20, 4): ("lnl-m", "lnl", "bmg", "xe2-lpg"),
    (30, 0): ("ptl-h", "ptl", "xe3-lpg"),
    (30, 1): ("ptl-u", "ptl-h", "ptl", "xe3-lpg"),
    (30, 3): ("wcl", "ptl-h", "ptl", "xe3-lpg"),
}


def target_names(architecture: int) -> tuple[str, ...]:
    """The names for a value of SYCL's `architecture` enumeration; none if it is unknown."""
    # The enumeration holds the IP version's major part from bit 30, and its minor from bit 22.
    return TARGETS.get((architecture >> 30, architecture >> 22 & 0xFF), ())
