"""This module gets our patches into the processes of --tokenizer-worker-num.

Those processes load no plugin. They import only the HTTP app that SGLang names to them, so we name
this module's `app`, whose lookup installs the patches and then returns the real app.
"""

import pkgutil

from sglang.srt.environ import envs

from sglang_lilicorr.envs import INTERNAL_APP
from sglang_lilicorr.host import patches

_PATCHED_APP = f"{__name__}:app"


def serve_patched_app() -> None:
    """Make the workers that this launcher starts import `app` from here."""
    app = envs.SGLANG_HTTP_SERVER_APP_PATH.get()
    if app != _PATCHED_APP:
        INTERNAL_APP.set(app)
        envs.SGLANG_HTTP_SERVER_APP_PATH.set(_PATCHED_APP)


def __getattr__(name: str) -> object:
    if name != "app":
        raise AttributeError(name)
    patches.install(patches.FRONTEND)
    return pkgutil.resolve_name(INTERNAL_APP.get())
