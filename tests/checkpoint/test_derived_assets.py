"""A Meta folder has only tokenizer.model. Meta's own tokenizer and chat format are the oracles."""

import pytest
import torch
from llama_models.datatypes import RawMessage
from llama_models.llama3.chat_format import ChatFormat
from llama_models.llama3.multimodal.image_transform import VariableSizeImageTransform
from llama_models.llama3.tokenizer import Tokenizer as MetaTokenizer
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoProcessor, MllamaForConditionalGeneration

from checkpoint.assets.bundle import ASSET_NAMES, Assets
from checkpoint.assets.tokenizer_files import derive_tokenizer_model
from checkpoint.errors import CheckpointError
from checkpoint.open import describe
from tests.checkpoint.weights import converted
from tests.support.tiny import META_PACKAGE, PHOTOS, TOKENIZER_MODEL


@pytest.fixture
def bare_meta(tiny, tmp_path):
    folder = converted(tiny(), tmp_path / "meta", "meta")
    for name in set(ASSET_NAMES) - {"tokenizer.model"}:
        (folder / name).unlink(missing_ok=True)
    return folder


def test_the_derived_llama_3_tokenizer_equals_metas_and_derives_its_file_back():
    ranks = TOKENIZER_MODEL.read_bytes()
    derived = Assets(META_PACKAGE, {"tokenizer.model": ranks}).tokenizer_json()
    ours, theirs = Tokenizer.from_str(derived), MetaTokenizer(TOKENIZER_MODEL)
    code = (META_PACKAGE / "llama3" / "multimodal" / "image_transform.py").read_text()
    prose = "  It's 1234567 naïve\r\n\n 猫が好き。 🐕‍🦺 việc nhiều жизнь \t\x00 I'LL  "
    for text in (code, prose):
        ids = ours.encode(text).ids
        assert ids == theirs.encode(text, bos=True, eos=False)
        assert ours.decode(ids) == text
    for token in ("<|eot_id|>", "<|python_tag|>", "<|finetune_right_pad_id|>"):
        assert ours.token_to_id(token) == theirs.special_tokens[token]
    assert ours.token_to_id("<|image|>") == 128256
    assert derive_tokenizer_model(derived) == ranks


def test_transformers_runs_an_export_of_a_bare_meta_folder(bare_meta, tmp_path):
    export = converted(bare_meta, tmp_path / "hf", "hf")
    processor = AutoProcessor.from_pretrained(export)
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", "Bye")]
    chat = ChatFormat(MetaTokenizer(bare_meta / "tokenizer.model"))
    expected = chat.encode_dialog_prompt([RawMessage(role=r, content=c) for r, c in turns]).tokens
    messages = [{"role": r, "content": [{"type": "text", "text": c}]} for r, c in turns]
    assert processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True) == [
        expected
    ]

    photo = Image.open(PHOTOS[0]).resize((56, 28))
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who?"}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(photo, text, add_special_tokens=False, return_tensors="pt")
    tiles, _ = VariableSizeImageTransform(size=28)(photo, max_num_chunks=4)
    torch.testing.assert_close(inputs.pixel_values[0, 0, :2], tiles)
    model = MllamaForConditionalGeneration.from_pretrained(export)
    assert (inputs.input_ids == model.config.image_token_id).sum() == 1
    assert model.generation_config.eos_token_id == chat.tokenizer.stop_tokens
    tokens = model.generate(**inputs, min_new_tokens=2, max_new_tokens=2)
    assert tokens.shape[1] == inputs.input_ids.shape[1] + 2


def test_another_models_tokenizer_is_refused(bare_meta):
    (bare_meta / "tokenizer.model").write_bytes(TOKENIZER_MODEL.read_bytes())
    with pytest.raises(CheckpointError, match=r"tokenizer\.model gives 128,256 tokens"):
        describe(str(bare_meta))
