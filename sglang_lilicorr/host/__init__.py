"""The one door to SGLang. `api` is what the algorithms see of it."""
