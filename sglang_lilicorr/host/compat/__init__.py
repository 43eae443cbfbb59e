"""This package holds what differs between SGLang's versions. Import it through `installed`."""
