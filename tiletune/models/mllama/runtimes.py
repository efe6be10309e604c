"""How Mllama's runtimes differ from the function that a model was trained as."""

from checkpoint.source import Format
from checkpoint.spec import Numerics
from tiletune.models.mllama.config import MllamaSpec
from tiletune.models.mllama.native.meta import beyond_meta
from tiletune.models.mllama.native.torchtune import beyond_torchtune

_RUNTIMES: dict[Numerics, str] = {
    "transformers": "transformers 4.56 and later",
    "transformers-4.54": "transformers up to 4.54",
    "meta": "Meta's llama-models, after `tiletune convert --to meta`",
    "sglang": "SGLang with --mm-attention-backend sdpa (by its source, never run there)",
}


def runtimes(spec: MllamaSpec) -> str:
    if spec.numerics == "sglang" and spec.vision.layers - 1 in spec.vision.taps:
        return "none: SGLang cannot tap the last vision layer"
    return _RUNTIMES[spec.numerics]


def numerics_notice(spec: MllamaSpec, format: Format) -> str | None:
    if format == "hf" and spec.numerics != "transformers":
        other, remedy = _RUNTIMES["transformers"], "train with model.numerics=transformers"
        taps = [tap - 1 for tap in spec.vision.taps]
        if spec.numerics == "transformers-4.54" and min(taps, default=-1) >= 0:
            remedy = f"set intermediate_layers_indices to {taps} in config.json, or {remedy}"
    elif format in ("meta", "torchtune") and spec.numerics != "meta":
        other = "Meta's code" if format == "meta" else "torchtune"
        remedy = "train with model.numerics=meta"
    elif format == "torchtune":
        other = "torchtune 0.6, which has no filler tokens and no padding mask in its encoder"
        return f"Its outputs will differ in {other}. Serve the meta format to avoid that."
    else:
        return None
    return (
        f"This model uses the {spec.numerics} numerics, which suit {runtimes(spec)}. Its outputs "
        f"will differ in {other}. To serve it there, {remedy}."
    )


def compatibility_notice(spec: MllamaSpec, format: Format) -> str | None:
    """What to tell the user if the format's own runtime cannot build this model."""
    if format == "meta" and (fields := beyond_meta(spec)):
        runtime = "Meta's code"
    elif format == "torchtune" and (fields := beyond_torchtune(spec)):
        runtime = "torchtune"
    else:
        return None
    return (
        f"{runtime} cannot load this model as it is, because it hard-codes other values for "
        f"{', '.join(fields)}. tiletune reads them from tiletune.json. Keep that file with the "
        "weights."
    )
