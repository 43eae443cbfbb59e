"""This command prints how the installed SGLang differs from the tested version of its series."""

from sglang_lilicorr.host.contract import attributes, modules, signatures
from sglang_lilicorr.host.untested import FINDING_PREFIX

import_failures = modules.failures()  # This comes first, since it loads the plugins like a launch.
differences = [*signatures.differences(), *import_failures]
if not import_failures:  # Attributes can be checked only on classes that could be imported.
    differences += attributes.differences()
for difference in dict.fromkeys(differences):
    print(FINDING_PREFIX + difference)
if not differences:
    print("The interfaces that we use are unchanged.")
raise SystemExit(bool(differences))
