"""Prints what differs from the tested version of the installed SGLang's series."""

from sglang_lilicorr.host.contract import attributes, modules, signatures
from sglang_lilicorr.host.untested import DIFFERS

failures = modules.failures()  # First, since it loads the plugins as a launch does.
differences = [*signatures.differences(), *failures]
if not failures:  # Attributes can be checked only on classes that are there.
    differences += attributes.differences()
for difference in dict.fromkeys(differences):
    print(DIFFERS + difference)
if not differences:
    print("The interfaces that we use are unchanged.")
raise SystemExit(bool(differences))
