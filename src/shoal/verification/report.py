"""What a verification found."""

from dataclasses import dataclass

KINDS = ("loss", "gradient", "norm", "weight", "buffer")
_SHOWN = 3  # of each kind


@dataclass(frozen=True)
class Difference:
    kind: str  # one of KINDS
    name: str  # of the parameter or buffer, if it concerns one
    step: int
    size: float  # relative to the plain run's norm; for a weight, to that of its change
    allowed: float

    @property
    def excess(self) -> float:
        return self.size / self.allowed if self.size == self.size else float("inf")

    def __str__(self) -> str:
        place = f"the {self.kind} of `{self.name}`" if self.name else f"the {self.kind}"
        return (
            f"{place} differs by {self.size:.1e} in step {self.step} (allowed {self.allowed:.1e})"
        )


@dataclass(frozen=True)
class Verification:
    """True if it passed. `differences` has each place's largest, the worst first."""

    differences: list[Difference]
    notes: list[str]

    @property
    def passed(self) -> bool:
        return self.differences[0].excess <= 1

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = ["Passed." if self.passed else f"FAILED: {self.differences[0]}."]
        for kind in KINDS:
            largest = [each for each in self.differences if each.kind == kind][:_SHOWN]
            lines += [f"  {'!' if each.excess > 1 else ' '} {each}" for each in largest]
        return "\n".join([*lines, "Each is relative to the plain run's size.", *self.notes])
