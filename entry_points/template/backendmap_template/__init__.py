"""The backend's declaration. It imports no framework, so that type checks stay cheap."""

from backendmap import Backend

BACKEND = Backend(
    {"linear": f"{__name__}.framework.ShardedLinear"},
    implementations={"linear": {"sharded": f"{__name__}.plugin.Sharded"}},
    storage=f"{__name__}.plugin.TemplateStorage",
    runtime=f"{__name__}.plugin.TemplateRuntime",
)
