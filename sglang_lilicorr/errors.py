"""The error that users see."""


class LiLiCorrError(ValueError):
    """Bad input or an unsupported set-up. The message names the cause and the fix."""
