"""Reads the YAML file of `--dllm-algorithm-config`."""

import re
from collections.abc import Hashable
from pathlib import Path

import yaml

from sglang_lilicorr.errors import LiLiCorrError


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last value."""

    def construct_mapping(
        self, node: yaml.MappingNode, deep: bool = False
    ) -> dict[Hashable, object]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
        return super().construct_mapping(node, deep)


# Without this, PyYAML reads a number such as 1e-3 as a string.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_rule_file(path: str) -> dict[str, object]:
    """Return the file's keys and values. If it has anything else, raise `LiLiCorrError`."""
    fix = "Write one `key: value` on each line, such as `threshold: 0.9`."
    try:
        content = yaml.load(Path(path).expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise LiLiCorrError(
            f"--dllm-algorithm-config {path} cannot be read ({error.strerror}). Name a YAML file."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise LiLiCorrError(f"{path} is not valid YAML: {reason}. {fix}") from None
    if content is not None and not isinstance(content, dict):
        raise LiLiCorrError(f"{path} holds {content!r:.60}, not keys and values. {fix}")
    return content or {}
