"""The README's picture: `python -m benchmarks.demo_picture docs/demo.svg` runs the real demo."""

import os
import re
import subprocess
import sys
from pathlib import Path

import typer
from rich.console import Console
from rich.text import Text

QUESTIONS = (
    "A baker sells 12 loaves a day for 3 dollars each. How much does she earn in 5 days?",
    "Write a Python function that checks whether a number is prime.",
)


def main(picture: Path) -> None:
    command = [sys.executable, "-m", "sglang_lilicorr.cli", "demo", "--max-new-tokens", "80"]
    colours = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}
    output = subprocess.check_output([*command, *QUESTIONS], env=colours, text=True)
    console = Console(record=True, width=96)
    console.print(Text.from_ansi(output.strip().partition("\n")[2]))
    svg = console.export_svg(title="lilicorr demo")
    # The picture needs no font from the web.
    picture.write_text(re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL))


if __name__ == "__main__":
    typer.run(main)
