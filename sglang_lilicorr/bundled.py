"""The drafters that ship inside the package."""

from pathlib import Path

DEMO_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FOLDERS = {DEMO_TARGET.lower(): "smollm2-135m-instruct"}


def bundled_drafter(target: str) -> Path | None:
    """The folder of our drafter for the Hub model `target`, if there is one."""
    name = _FOLDERS.get(target.lower())
    return Path(__file__).parent / "drafters" / name if name else None
