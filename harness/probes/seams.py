"""How a probe gets into a server: around one of our public functions, named by the object itself.

Each phase of the decode step is such a function. A rename then fails at the probe's import.
"""

import json
from pathlib import Path

from sglang_lilicorr.host import patching


def around(function, hook):
    """From now on, `hook` runs in place of `function`, and gets it as its first argument."""
    module, name = function.__module__, function.__qualname__
    assert not (module.startswith("sglang_lilicorr") and function.__name__.startswith("_")), name
    patching.install([patching.Patch((f"{module}.{name}",), hook, "A probe.", "Its test goes.")])


def note(folder, name, record):
    """For `Server.recording`."""
    with Path(folder, f"{name}.jsonl").open("a") as file:
        print(json.dumps(record), file=file)


def skip(function):
    around(function, lambda *_, **__: None)
