"""The exceptions that callers may want to tell apart."""


class BackendNotInstalledError(ModuleNotFoundError):
    """A package that the backend needs is absent. The message gives the install command."""


class BackendImportError(ImportError):
    """A backend's package is installed but fails to import. ``__cause__`` is the original error."""


class PluginError(ImportError):
    """An entry point is broken, stale or claimed twice. The message names its distribution."""


class LossyWriteWarning(UserWarning):
    """A weight is quantised, so reading it back only approximates what was written."""


class LaunchError(RuntimeError):
    """A rank started by ``launch`` raised or died. The message holds that rank's traceback."""


class CheckpointError(ValueError):
    """A stored file is missing, truncated, corrupt or of a newer format. The message names it."""
