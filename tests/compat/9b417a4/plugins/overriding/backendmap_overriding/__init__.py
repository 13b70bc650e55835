from backendmap import Backend

BACKEND = Backend(
    {
        "linear": f"{__name__}.plugin.Linear",
        "module": f"{__name__}.plugin.Wrapper",
        "parameter": f"{__name__}.plugin.Parameter",
    },
    implementations={"linear": {"sharded": f"{__name__}.plugin.Builder"}},
    storage=f"{__name__}.plugin.OverridingStorage",
    runtime=f"{__name__}.plugin.OverridingRuntime",
)
