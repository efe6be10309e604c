"""How Mllama's runtimes differ from the function that a model was trained as."""

from checkpoint.families.mllama.spec import MllamaSpec
from checkpoint.source import Format


def numerics_notice(spec: MllamaSpec, format: Format) -> str | None:
    remedy = "tiletune itself reads the recorded numerics."
    if format == "hf" and spec.numerics == "meta":
        taps = [tap - 1 for tap in spec.vision.taps]
        shift = f"set intermediate_layers_indices to {taps} in config.json for Meta's features, or "
        return (
            "This model uses Meta's numerics. transformers 4.56 and later tap the vision encoder "
            "one layer later, and let text before the first image attend to it. To serve it there, "
            f"{shift if min(taps, default=-1) >= 0 else ''}train with model.numerics=transformers. "
            + remedy
        )
    if format in ("meta", "torchtune") and spec.numerics == "transformers":
        runtime = "Meta's code" if format == "meta" else "torchtune"
        return (
            f"This model uses the numerics of transformers. {runtime} taps the vision encoder one "
            "layer earlier, and hides the image from text before it. For weights that were trained "
            f"in transformers' numerics, serve the hf format, or train with model.numerics=meta. "
            + remedy
        )
    if format == "torchtune":
        return (
            "This model uses Meta's numerics. torchtune 0.6 leaves out the vision encoder's filler "
            "tokens and padding mask, so its outputs differ. Serve the meta format to avoid that. "
            + remedy
        )
    return None
