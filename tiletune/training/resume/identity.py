"""What makes two runs the same run. Length, learning rate, precision and mesh do not count."""

import hashlib
import json
from itertools import groupby

from checkpoint.keys import EMBEDDING, HEAD
from checkpoint.source import Description, Source
from checkpoint.storage.regions import raw_bytes
from tiletune.builder.lora import LoraPlan
from tiletune.builder.quantize import is_quantized
from tiletune.builder.weights import StartingWeights
from tiletune.config.schema import Config
from tiletune.data.chat.template_choice import with_chosen_template
from tiletune.inference.predict.questions import Answerer
from tiletune.models.registry import family_of, tensor_shapes
from tiletune.training.datasets import RunData
from tiletune.training.resume.run_folder import Identity

_PIXEL_SETTINGS = (
    *("image_mean", "image_std", "do_normalize"),
    *("rescale_factor", "do_rescale", "resample"),
)


def identify(
    config: Config,
    start: StartingWeights,
    target: Description,
    data: RunData,
    lora: LoraPlan | None,
    teacher: Answerer | None,
) -> Identity:
    """The keys are stored in run.json. Add one freely, but change none without a migration."""
    assets = with_chosen_template(start.base.description, config.data).assets
    images, quantized = assets.image_settings(), is_quantized(config, start.base.description)
    spec, validation = target.spec, config.validation
    fit, base_fit = (
        family_of(m.spec).image_fit(m.assets) for m in (target, start.base.description)
    )
    is_rescaled = spec.scale_factor != start.stored.scale_factor
    factors = sorted(start.adapter.factors.items()) if start.adapter else []
    # The dataset's fingerprint leaves out the column that validation.by names.
    held_out = data.validation and data.validation.order.samples.tolist()
    splits_by_image = data.left_out or (validation.fraction and validation.by != "row")
    return {
        "weights": start.fingerprint,
        "chat_template": _digest(assets.chat_template()),
        "tokenizer": _digest(
            assets.settings("tokenizer.json") or assets.files.get("tokenizer.model")
        ),
        "special_token_rows": _special_rows(start.base),
        **{name: images.get(name) for name in _PIXEL_SETTINGS},
        **spec.geometry,
        "model.scale_factor": spec.scale_factor if is_rescaled else None,
        "model.resize": config.model.resize,
        "model.numerics": spec.numerics,
        "model.quantize": "nf4" if quantized else None,
        "data.image_fit": None if fit == base_fit else fit,
        "data.pdf_dpi": config.data.pdf_dpi,
        "dataset": data.training.dataset.fingerprint,
        "sample_count": len(data.training.order.samples),
        "validation_data": data.validation and data.validation.dataset.fingerprint,
        "validation.fraction": validation.fraction,
        "validation.by": validation.by if splits_by_image else None,
        "validation_rows": _digest(held_out) if validation.column else None,
        "data.shuffle": config.data.shuffle,
        "data.group_by_image": config.data.group_by_image,
        "data.supervise": config.data.supervise,
        "data.max_tokens": config.data.max_tokens,
        "data.overlong": config.data.overlong,
        "train.batch_size": config.train.batch_size,
        "train.objective": config.train.objective,
        "train.seed": config.train.seed,
        "train.trainable": sorted(set(config.train.trainable)),
        "lora.rank": lora and sorted({update.rank for update in lora.layers.values()}),
        "lora.alpha": lora and sorted({float(update.alpha) for update in lora.layers.values()}),
        "lora.targets": lora and _digest(sorted(lora.layers)),
        "lora.train_tables": lora and lora.train_tables,
        "lora.adapter": start.adapter and _digest([f[0, :8].tolist() for _, f in factors]),
        **({"teacher": _digest(teacher.identity)} if teacher else {}),
    }


def _special_rows(source: Source) -> str:
    """A digest of the added tokens' embeddings. The sampled fingerprint would miss their edits."""
    added = json.loads(source.description.assets.tokenizer_json()).get("added_tokens", [])
    shapes, digest = tensor_shapes(source.description.spec), hashlib.sha256()
    for name in (name for name in (EMBEDDING, HEAD) if name in shapes):
        vocab_size, hidden_size = shapes[name]
        ids = sorted(token["id"] for token in added if token["id"] < vocab_size)
        # Consecutive ids are read together, up to 256 of them.
        for _, pairs in groupby(enumerate(ids), lambda pair: (pair[1] - pair[0], pair[0] // 256)):
            span = [token for _, token in pairs]
            values = source.read(name, (slice(span[0], span[-1] + 1), slice(0, hidden_size)))
            digest.update(raw_bytes(values.double().contiguous()))
    return digest.hexdigest()[:12]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
