"""The adapters and patches that SGLang's versions share. `host.installed` has the rest."""
