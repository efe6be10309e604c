"""The aten overloads that both layers cover, by name."""

import torch

# Each interpolation op, and its filter.
FILTERS = {
    **{f"upsample_nearest{n}d": "nearest" for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": "nearest-exact" for n in (1, 2, 3)},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "linear",
    "upsample_trilinear3d": "linear",
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "antialiased linear",
    "_upsample_bicubic2d_aa": "antialiased cubic",
}
if hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):
    FILTERS["_upsample_lanczos2d_aa"] = "antialiased lanczos"

FOREACH = [
    f"_foreach_{name}.{overload}"
    for name in ("mul", "mul_", "div", "div_")
    for overload in ("Scalar", "ScalarList", "Tensor", "List")
]
