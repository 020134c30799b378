class ResultsError(ValueError):
    """A store or a notation cannot be used. The message names the cause and the fix."""
