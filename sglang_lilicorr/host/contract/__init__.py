"""All that we use of SGLang, held against the installed version without a server."""
