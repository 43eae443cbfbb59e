# The hooks go through ./run, so they use the versions of the tools that CI uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ./run ruff check --fix --force-exclude
        language: system
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: ./run ruff format --force-exclude
        language: system
        types_or: [python, markdown]
        require_serial: true
      - id: lint-imports
        name: import contracts
        entry: ./run lint-imports
        language: system
        files: ^(sglang_lilicorr/|dllm_algorithms/|pyproject\.toml$)
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: ./run mypy
        language: system
        files: ^(sglang_lilicorr/|dllm_algorithms/|pyproject\.toml$)
        pass_filenames: false
        stages: [pre-push]
default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]
