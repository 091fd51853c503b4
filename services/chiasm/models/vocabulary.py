"""A checkpoint's tokenizer, checked against its configuration."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import Family
from chiasm.models.generic.profile import GenericFamily
from chiasm.runtime.errors import StartupError


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str
    special_tokens: dict[str, str]  # bos_token and the like, which templates may use
    end_token_ids: tuple[int, ...]  # a grammar ends with the first
    grammar_end_token: str


def load_vocabulary(checkpoint: Checkpoint, family: Family) -> Vocabulary:
    chat = family.chat
    tokenizer_json = chat.tokenizer_json(checkpoint)
    try:
        tokenizer = Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"cannot load the tokenizer of {checkpoint.name}: {error}") from None
    if (actual := tokenizer.token_to_id(chat.placeholder)) != chat.placeholder_id:
        raise StartupError(
            f"{chat.placeholder} has the id {chat.placeholder_id} in config.json, "
            f"but {actual} in the tokenizer of {checkpoint.name}"
        )
    special_tokens = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in checkpoint.json("tokenizer_config.json").items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    end_tokens = [*chat.end_tokens, special_tokens.get("eos_token", "")]
    end_ids = [tokenizer.token_to_id(token) for token in end_tokens]
    generation = checkpoint.json("generation_config.json", optional=True)
    for config in (generation, checkpoint.config):
        configured = config.get("eos_token_id")
        end_ids += configured if isinstance(configured, list) else [configured]
    known = tuple(dict.fromkeys(token_id for token_id in end_ids if token_id is not None))
    if not known and isinstance(family, GenericFamily) and not family.profile.generates:
        return Vocabulary(tokenizer_json, special_tokens, (), "")
    if not known:
        raise StartupError(f"{checkpoint.name} names no end token")
    return Vocabulary(tokenizer_json, special_tokens, known, tokenizer.id_to_token(known[0]))
