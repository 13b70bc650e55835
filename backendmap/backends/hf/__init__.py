"""The ``hf`` backend, which is native PyTorch: torch.nn, transformers, DDP, FSDP2 and DTensor."""

from backendmap import Backend

BACKEND = Backend(
    {
        "linear": "torch.nn.Linear",
        "layer_norm": "torch.nn.LayerNorm",
        "module": "torch.nn.Module",
        "parameter": "torch.nn.Parameter",
        "embedding": "torch.nn.Embedding",
        "rms_norm": "torch.nn.RMSNorm",
    },
    # Each model of transformers defines its own norm, and a "LayerNorm" may be either kind.
    also={
        "linear": ["transformers.pytorch_utils.Conv1D"],
        "layer_norm": [
            "transformers.*.Cohere2LayerNorm",
            "transformers.*.Cohere2MoeLayerNorm",
            "transformers.*.CohereCompassLayerNorm",
            "transformers.*.CohereLayerNorm",
            "transformers.*.DebertaLayerNorm",
            "transformers.*.EsmFoldLayerNorm",
            "transformers.*.OlmoLayerNorm",
        ],
        "rms_norm": [
            "transformers.*RMSNorm",
            "transformers.*T5LayerNorm",
            "transformers.*.CpmAntLayerNorm",
            "transformers.*.ImageGPTLayerNorm",
            "transformers.*.Kosmos2_5LayerNorm",
            "transformers.*.Pix2StructLayerNorm",
            "transformers.*.Pop2PianoLayerNorm",
            "transformers.*.SwitchTransformersLayerNorm",
            "transformers.*.UdopLayerNorm",
        ],
    },
    packages={"torch": "torch", "transformers": "transformers"},
    implementations={
        "linear": {"torch": f"{__name__}.builders.Linear", "conv1d": f"{__name__}.builders.Conv1D"},
        "embedding": {"torch": f"{__name__}.builders.Embedding"},
        "norm": {"torch": f"{__name__}.builders.Norm"},
    },
    storage=f"{__name__}.storage.TorchStorage",
    runtime=f"{__name__}.runtime.TorchRuntime",
)
