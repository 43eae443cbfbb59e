"""The one exception that this package raises for a mistake that the user can correct."""


class LiLiCorrError(ValueError):
    """The input is bad or the set-up is unsupported. The message names the cause and the fix."""
