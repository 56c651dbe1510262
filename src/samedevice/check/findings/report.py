"""Everything that one run found."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any

from samedevice.check.findings.finding import Finding, Location

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Transfers:
    """Copies between host and GPU, and the times the host had to wait for the GPU."""

    to_device: int = 0
    to_host: int = 0
    syncs: int = 0

    def __add__(self, other: Transfers) -> Transfers:
        return Transfers(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def total(self) -> int:
        return self.to_device + self.to_host + self.syncs


@dataclass(frozen=True)
class Report:
    findings: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    operators: Counter[str] = field(default_factory=Counter)
    """How many PyTorch calls ran on each device."""
    transfers_by_line: dict[Location, Transfers] = field(default_factory=dict)

    @property
    def transfers(self) -> Transfers:
        return sum(self.transfers_by_line.values(), Transfers())

    @property
    def gpu_operators(self) -> int:
        return sum(count for device, count in self.operators.items() if device != "cpu")

    def busiest_lines(self) -> list[tuple[Location, Transfers]]:
        return sorted(self.transfers_by_line.items(), key=lambda row: -row[1].total)

    def with_finding(self, finding: Finding) -> Report:
        return replace(self, findings=[*self.findings, finding])

    def with_warning(self, warning: Finding) -> Report:
        return replace(self, warnings=[*self.warnings, warning])

    def to_json(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "findings": [finding.to_json() for finding in self.findings],
            "warnings": [warning.to_json() for warning in self.warnings],
            "operators": dict(self.operators),
            "transfers": asdict(self.transfers),
            "transfers_by_line": [
                {"at": asdict(line), **asdict(counts)} for line, counts in self.busiest_lines()
            ],
        }
