"""Types of the benchmarks' arguments."""


def name(text: str) -> str:
    return text.strip().lower()


def positive(text: str) -> int:
    """argparse reports a ValueError with this function's name."""
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number
