"""Prints what differs from the tested version of the installed SGLang's series."""

from sglang_lilicorr.host.contract import attributes, modules, signatures
from sglang_lilicorr.host.untested import DIFFERS

# Attributes can be checked only on classes that are there.
differences = [*signatures.differences(), *modules.failures()]
if not modules.failures():
    differences += attributes.differences()
for difference in dict.fromkeys(differences):
    print(DIFFERS + difference)
if not differences:
    print("The interfaces that we use are unchanged.")
raise SystemExit(bool(differences))
