"""From the flags to a checked configuration, in the process that launches the server."""
