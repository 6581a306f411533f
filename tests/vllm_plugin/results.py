"""What a simulated engine reports, and the checks that several tests make of it."""

from dataclasses import dataclass, field


@dataclass
class Result:
    log: list = field(default_factory=list)
    graphs: list = field(default_factory=list)
    """The operators of each piece that Inductor compiled, after all of vLLM's passes."""
    weight_bytes: int = 0
    outputs: dict = field(default_factory=dict)
    """By M, as are the rest."""
    operators: dict = field(default_factory=dict)
    calls: dict = field(default_factory=dict)
    """``(kernel, M)`` for each call of a stand-in."""
    eager: dict = field(default_factory=dict)
    eager_calls: dict = field(default_factory=dict)
