"""Loading a Hugging Face tokenizer, and facts about one: its fingerprint, size and token lengths."""

import hashlib
import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from data_tools.common.errors import InputError
from data_tools.common.storage import Store

if TYPE_CHECKING:
    import numpy as np
    from transformers import PreTrainedTokenizerFast

FastTokenizer: TypeAlias = "PreTrainedTokenizerFast"  # in quotes, as importing transformers takes a second
# Causal models refuse token_type_ids, and the clean-up would turn "a ." into "a.".
PLAIN_SETTINGS = {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
_PLAIN_CLASS = "PreTrainedTokenizerFast"


def load_tokenizer(name_or_folder: str, revision: str | None = None) -> FastTokenizer:
    """Load a fast tokenizer, and make sure that it has an EOS token. No code from the hub or the folder is ever run."""
    folder = Path(name_or_folder).expanduser()
    if not name_or_folder or folder.is_file() or (name_or_folder[0] in "./~" and not folder.is_dir()):
        raise InputError(f"The tokenizer '{name_or_folder}' is not a folder. Give the one that holds tokenizer.json.")
    return _load(str(folder) if folder.is_dir() else name_or_folder, name_or_folder, revision)


def stored_tokenizer(folder: Store, only: Collection[str] = ()) -> FastTokenizer:
    """The tokenizer saved in a folder on disk or at a URL. With `only`, its other files are not looked at."""
    names = only or folder.files()
    if not names:
        raise InputError(f"There is no tokenizer at {folder}. Check the path, or convert the corpus again.")
    if not (folder.is_remote or only):
        return _load(str(folder.path), shown_as=str(folder))
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            (folder / name).download(Path(scratch, name))
        return _load(scratch, shown_as=str(folder))


def _load(location: str, shown_as: str, revision: str | None = None) -> FastTokenizer:
    try:
        tokenizer = _tokenizer_class(Path(location)).from_pretrained(
            location, revision=revision, trust_remote_code=False, **PLAIN_SETTINGS
        )
    except Exception as error:  # the libraries raise anything from OSError to a bare Exception
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        fix = (
            "The folder must hold what `save_pretrained` writes, and need no code of its own."
            if Path(location).is_dir()
            else "Check the name and the network, set HF_TOKEN if it is gated, or give a folder that holds a copy."
        )
        raise InputError(f"Cannot load the tokenizer {shown_as}: {cause}. {fix}") from None
    if not tokenizer.is_fast:
        raise InputError(f"The tokenizer {shown_as} has no fast form (tokenizer.json). Choose one that has.")
    if tokenizer.eos_token is None:
        if tokenizer.sep_token is None:
            raise InputError(
                f"The tokenizer {shown_as} has neither an EOS nor a SEP token to end documents with. "
                "Save a copy with `eos_token` set, and give its folder."
            )
        tokenizer.eos_token = tokenizer.sep_token
    return tokenizer


def _tokenizer_class(folder: Path) -> Any:
    """`AutoTokenizer` imports transformers' code for models, which takes seconds. Tokenizers trained here need none."""
    import transformers

    settings = folder / "tokenizer_config.json"
    is_plain = settings.is_file() and json.loads(settings.read_bytes()).get("tokenizer_class") == _PLAIN_CLASS
    return getattr(transformers, _PLAIN_CLASS if is_plain else "AutoTokenizer")


def fingerprint(tokenizer: FastTokenizer) -> str:
    """A hash of the vocabulary: which token has which id. A model can read any shards that agree with it in this."""
    return _hash(sorted(tokenizer.get_vocab().items()))


def full_fingerprint(tokenizer: FastTokenizer, of_vocabulary: str = "") -> str:
    """A hash of all that decides the ids of a text or a chat: the vocabulary, the rules, and the chat template."""
    vocabulary = of_vocabulary or fingerprint(tokenizer)
    return _hash([vocabulary, rules_fingerprint(tokenizer), tokenizer.chat_template, tokenizer.eos_token])


def rules_fingerprint(tokenizer: FastTokenizer) -> str:
    """A hash of how text is cut into tokens: the normaliser, the splitting into words, and the merges."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    model = {key: value for key, value in description["model"].items() if not isinstance(value, dict)}
    return _hash([description["normalizer"], description["pre_tokenizer"], model])


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def vocab_size(tokenizer: FastTokenizer) -> int:
    """One more than the highest id, which exceeds `len(tokenizer)` where the ids have gaps."""
    return max(tokenizer.get_vocab().values()) + 1


def token_dtype(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 2**16 else "uint32"


def token_byte_lengths(tokenizer: FastTokenizer) -> "np.ndarray":
    """For each id, the UTF-8 bytes of text that it stands for: a word-start mark is one space, a special token none."""
    import numpy as np

    description = json.loads(tokenizer.backend_tokenizer.to_str())
    model = description["model"]
    steps = _steps(description["pre_tokenizer"]) + _steps(description["decoder"])
    kinds = {step["type"] for step in steps}
    marks_spaces = "Metaspace" in kinds or any(step.get("pattern") == {"String": "▁"} for step in steps)
    inside_word, word_end = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")

    def length(token: str) -> int:
        if (model.get("byte_fallback") or "ByteFallback" in kinds) and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return 1
        if inside_word:
            token = token.removeprefix(inside_word) if token.startswith(inside_word) else f" {token}"
        if word_end:
            token = token.replace(word_end, " ")
        if "ByteLevel" in kinds:
            return len(token)  # each byte is written as one character
        return len((token.replace("▁", " ") if marks_spaces else token).encode())

    lengths = np.zeros(vocab_size(tokenizer), np.int32)
    for token, token_id in tokenizer.get_vocab().items():
        lengths[token_id] = length(token)
    for token_id, added in tokenizer.added_tokens_decoder.items():
        text = added.content.replace("▁", " ") if marks_spaces else added.content
        lengths[token_id] = 0 if added.special else len(text.encode())
    lengths[tokenizer.all_special_ids] = 0
    return lengths


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for inner in component.get("pretokenizers", component.get("decoders", [])) for step in _steps(inner)]
