"""The sampling parameters with which a request asks for constrained output."""

GRAMMAR_FIELDS = ("json_schema", "regex", "ebnf", "structural_tag")
