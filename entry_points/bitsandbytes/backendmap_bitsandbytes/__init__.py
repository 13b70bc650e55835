"""bitsandbytes: linears whose weights are kept in 4 or 8 bits."""

from backendmap import Backend

BACKEND = Backend(
    {
        "linear": "bitsandbytes.nn.Linear4bit",
        "embedding": "torch.nn.Embedding",
        "layer_norm": "torch.nn.LayerNorm",
        "rms_norm": "torch.nn.RMSNorm",
        "module": "torch.nn.Module",
        "parameter": "bitsandbytes.nn.Params4bit",
    },
    also={
        "linear": ["bitsandbytes.nn.Linear8bitLt"],
        "embedding": ["bitsandbytes.nn.Embedding4bit", "bitsandbytes.nn.Embedding8bit"],
        "parameter": ["bitsandbytes.nn.Int8Params"],
    },
    packages={"bitsandbytes": "bitsandbytes"},
    implementations={
        "linear": {"4bit": f"{__name__}.layers.FourBit", "8bit": f"{__name__}.layers.EightBit"}
    },
    storage=f"{__name__}.storage.QuantizedStorage",
    runtime=f"{__name__}.layers.QuantizedRuntime",
)
