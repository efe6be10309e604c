import pytest

from tiletune.config_loading import compose_config


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        ("prompt", "What is it, roughly?"),
        ("system", "[OCR] Don't guess (ever)."),
        ("split", "train[:1000]"),
        ("subset", "2014_01"),
        ("subset", "français"),
        ("path", "[2024] scans/a=b.jsonl"),
    ],
)
def test_a_key_whose_type_is_text_takes_what_was_typed(key, typed):
    assert getattr(compose_config([f"data.{key}={typed}"]).data, key) == typed
