"""An instance of each public value class, made through the public interface."""

import backendmap as bm
from backendmap import layout, registry


def without_torch():
    mapping = bm.BackendMapping("bmt")
    mapping.register("linear", "acme.layers.Dense")
    mesh = layout.device_mesh((2, 3), range(6, 12), ("dp", "tp"))
    shard = layout.ShardMetadata((2, 0), (3, 4), "rank:1/cuda:1")
    linear = registry.LinearConfig(in_features=3, out_features=5, bias=False, dtype="bf16")
    return {
        "Backend": bm.Backend({"linear": "acme.Dense"}, also={"linear": ["acme.*Linear"]}),
        "BackendImportError": bm.BackendImportError("acme does not load", name="acme"),
        "BackendMapping": mapping,
        "BackendNotInstalledError": bm.BackendNotInstalledError("no acme", name="acme"),
        "LaunchError": bm.LaunchError("Rank 1 of 2 died"),
        "LossyWriteWarning": bm.LossyWriteWarning("nf4"),
        "PluginError": bm.PluginError("acme is stale"),
        "Copy": layout.plan_copies([layout.ShardMetadata((0, 0), (5, 4))], [shard], (5, 4))[0],
        "DTensor": layout.DTensor(("2 * n", 4), "float32", mesh, "S[0], P"),
        "Layout": layout.DTensor((5, 4), None, mesh, "P, S[0]").layout(),
        "LayoutError": layout.LayoutError("a gap"),
        "Mesh": mesh,
        "Mesh.submesh": mesh.submesh("tp", 10),
        "Placement": layout.Placement.from_text("S[1], R, P"),
        "ShardMetadata": shard,
        "Choice": registry.Choice("fast", {"slow": "its priority is lower"}),
        "ConfigBundle": registry.ConfigBundle("auto", linear, {"tile": 8}),
        "ConfigBundle[LinearConfig]": registry.ConfigBundle[registry.LinearConfig]("hf", linear),
        "EmbeddingConfig": registry.EmbeddingConfig(num_embeddings=7, embedding_dim=3),
        "LinearConfig": linear,
        "ModuleConfig": registry.ModuleConfig(),
        "NormConfig": registry.NormConfig(kind="rms_norm", normalized_shape=(3,), eps=0.1),
    }


def with_torch():
    import torch

    from backendmap import checkpoint, parallel, plugin

    cp_plan = {
        "": {parallel.ParamId("x", 0): parallel.CPInput(1, 3, optional=True)},
        "norm": "tokenwise",
        "head": [parallel.CPOutput(1, 3)],
    }
    tp_plan = {"up": "column", "down": {"style": "row", "columns": {"up": "heads"}}}
    return {
        "AttentionConfig": parallel.AttentionConfig(ranks=4, heads=8, kv_heads=2, mask="keys"),
        "CPInput": parallel.CPInput(2, 4, True),
        "CPOutput": parallel.CPOutput(-1),
        "CheckpointError": checkpoint.CheckpointError("index.json is truncated"),
        "Description": bm.describe(torch.nn.Linear(3, 5, dtype=torch.float64)),
        "ParamId": parallel.ParamId("hidden_states", 0),
        "Piece": plugin.Piece.whole(torch.arange(6.0).view(2, 3)),
        "Report": parallel.Report(ok=False, tp=2, module="up", cause="it differs"),
        "TransformerMetadata": parallel.TransformerMetadata(
            cp_plan, tp_plan, replicated={"conv": "it is no linear"}
        ),
    }
