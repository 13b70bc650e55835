"""The names of torch's dtypes, and their aliases."""

NAMES = [
    *("bool", "bfloat16", "float16", "float32", "float64", "complex32", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
    "float4_e2m1fn_x2",
]
_ALIASES = {
    **dict.fromkeys(("half", "fp16"), "float16"),
    **dict.fromkeys(("float", "fp32"), "float32"),
    **dict.fromkeys(("double", "fp64"), "float64"),
    **{"bf16": "bfloat16", "short": "int16", "int": "int32", "long": "int64"},
    **{"cfloat": "complex64", "cdouble": "complex128"},
}


def canonical_dtype_name(dtype: object) -> str:
    """Return torch's name for a dtype or its text. Unknown text comes back in lower case."""
    name = str(dtype).lstrip("\ufeff").strip().lower().removeprefix("torch.")
    return _ALIASES.get(name, name)
