"""These checks compare all that we use of SGLang with the installed version, without a server."""
