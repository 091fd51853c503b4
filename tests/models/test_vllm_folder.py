"""The folder that vLLM opens."""

import json
import shutil

from transformers import AutoTokenizer

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.vllm_folder import write_vllm_folder
from chiasm.runtime.settings import DeviceSettings


def test_its_tokenizer_loads_beside_an_older_map_of_special_tokens(tiny, tmp_path):
    """granite-docling has such a map."""
    model = shutil.copytree(tiny("smolvlm"), tmp_path / "model")
    tokens = {"additional_special_tokens": [{"content": "<image>", "normalized": False}]}
    (model / "special_tokens_map.json").write_text(json.dumps(tokens))
    (folder := tmp_path / "for-vllm").mkdir()
    write_vllm_folder(folder, Checkpoint(str(model)), DeviceSettings())
    vocabulary = AutoTokenizer.from_pretrained(tiny("smolvlm")).get_vocab()
    assert AutoTokenizer.from_pretrained(folder).get_vocab() == vocabulary
