"""Windows of tokens to run a model on: from a file, or written by the model itself."""

import codecs
import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

LEAST_TOKENS = 512
_LEAST_WINDOWS = 4
_PASSAGE_CHARACTERS = 4096
_SPARE_CHARACTERS = 16  # For each token that is wanted. Text has about four.
_TOKENS_WRITTEN_AT_ONCE = 16384  # This bounds the cache of keys and values.

Passage = str | list[dict[str, Any]]  # Plain text, or the messages of a chat.


def progress_bar(description: str, total: int) -> Any:
    """On standard error, if that is a terminal."""
    from tqdm.auto import tqdm

    shape = "{l_bar}{bar}| {elapsed}<{remaining}"
    return tqdm(desc=description, total=total, bar_format=shape, leave=False, disable=None)


def load_tokenizer(folder: str, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"the tokenizer of {folder} cannot be loaded: {error}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes such a one from no files.
        raise ValueError(f"{folder} has no tokenizer; put its files beside the model")
    return tokenizer


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8, from byte {error.start} on; save it as UTF-8 text") from None
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _record(line: str) -> Passage | None:
    """What a line of JSON Lines holds. None if it is no such line."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match fields:
        case {"text": str(text)}:
            return text + "\n\n"
        case {"messages": [_, *_] as chat} if all(isinstance(each, dict) and "role" in each for each in chat):
            return list(chat)
    return None


def _cut(text: str) -> list[Passage]:
    """At the ends of lines, where it has any."""
    return re.findall(rf"(?s).{{1,{_PASSAGE_CHARACTERS}}}(?:\n|\Z)|.{{{_PASSAGE_CHARACTERS}}}", text)


def read_passages(path: Path) -> list[Passage]:
    text = _decode(path)
    if not text.strip():
        raise ValueError(f"{path} is empty; give a file of text")
    has_records = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if not has_records and _record(text.lstrip().partition("\n")[0]) is None:
        return _cut(text)
    passages: list[Passage] = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        if (record := _record(line)) is None:
            raise ValueError(
                f'{path}: line {number} is not a JSON object with "text", or with "messages" that each have '
                'a "role"; give one such object on each line'
            )
        passages += _cut(record) if isinstance(record, str) else [record]
    return passages


def _tokens_of(passage: Passage, tokenizer: Any, path: Path) -> list[int]:
    if not isinstance(passage, str):
        if not tokenizer.chat_template:
            raise ValueError(f'{path} holds "messages", but the model has no chat template; give it "text"')
        try:
            passage = tokenizer.apply_chat_template(passage, tokenize=False)
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"{path}: the model's chat template refuses its messages: {error}") from None
    whole = re.sub("[\ud800-\udfff]", "\ufffd", str(passage))  # JSON can spell half of a character.
    return tokenizer(whole, add_special_tokens=False, verbose=False).input_ids


def _sample(path: Path, tokenizer: Any, tokens: int) -> list[int]:
    """The tokens of evenly spaced passages: at least so many, if the file has them."""
    passages = read_passages(path)
    step = sum(len(str(passage)) for passage in passages) // (_SPARE_CHARACTERS * tokens)
    while True:
        found = [token for each in passages[:: max(step, 1)] for token in _tokens_of(each, tokenizer, path)]
        if len(found) >= tokens or step <= 1:
            return found
        step //= 2


def check_tokens(source: object, ids: Tensor, model: Any) -> None:
    """On a GPU, looking up a token that is not there would end the process."""
    known = model.config.get_text_config().vocab_size
    if (unknown := ids[(ids < 0) | (ids >= known)]).numel():
        raise ValueError(
            f"{source} holds token {int(unknown[0])}, but the model has only {known}; "
            "use the model's own tokenizer, and text without tokens that were added to it"
        )


def _opening(tokenizer: Any) -> Tensor:
    """The special tokens with which every text begins. Some models are lost without them."""
    if tokenizer is None:
        return torch.empty(0, dtype=torch.int64)
    encoded = tokenizer("a", return_special_tokens_mask=True)
    count = [*encoded.special_tokens_mask, 0].index(0)
    return torch.tensor(encoded.input_ids[:count], dtype=torch.int64)


def _shape(model: Any, tokens: int, length: int) -> tuple[int, int]:
    """How many windows, and how long."""
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or length
    length = min(length, longest if longest > 0 else length, tokens // _LEAST_WINDOWS)
    return tokens // length, length


def read_windows(
    path: str | os.PathLike[str], model: Any, tokenizer: Any, tokens: int, length: int
) -> Tensor:
    """[windows, length], spread evenly over the file. If it has fewer `tokens`, all of them."""
    file = Path(path)
    found = torch.tensor(_sample(file, tokenizer, tokens))
    if len(found) < LEAST_TOKENS:
        raise ValueError(f"{file} is too short: it has {len(found)} tokens; give at least {LEAST_TOKENS}")
    count, length = _shape(model, min(tokens, len(found)), length)
    opening = _opening(tokenizer)
    starts = torch.arange(count) * len(found) // count
    taken = found[starts[:, None] + torch.arange(length - len(opening))]
    check_tokens(file, taken, model)
    return torch.cat([opening.expand(count, -1), taken], 1)


def can_write(model: Any) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder


@contextlib.contextmanager
def _without_own_settings(model: Any) -> Iterator[None]:
    """`generate` would take whatever it is not told from the model's files: penalties, beams, time limits."""
    from transformers import GenerationConfig

    own = model.generation_config
    model.generation_config = GenerationConfig(eos_token_id=own.eos_token_id, pad_token_id=0, use_cache=True)
    try:
        yield
    finally:
        model.generation_config = own


def write_windows(model: Any, tokenizer: Any, tokens: int, length: int, seed: int) -> Tensor:
    """[windows, length]. Each starts with a random token, and goes on by the model's own probabilities."""
    count, length = _shape(model, tokens, length)
    generator = torch.Generator(model.device).manual_seed(seed)
    # Vocabularies end with rare and reserved tokens.
    common = model.config.get_text_config().vocab_size // 2
    first = torch.randint(common, (count, 1), generator=generator, device=model.device)
    prompts = torch.cat([_opening(tokenizer).to(model.device).expand(count, -1), first], 1)
    steps = length - prompts.shape[1]

    def sample(_: Tensor, scores: Tensor) -> Tensor:
        """Leaves `generate` no choice, and so neither uses nor changes torch's own random state."""
        bar.update(len(scores))
        chances = scores.softmax(-1)
        if chances.isnan().any():
            raise ValueError("the model predicts NaN or infinity; if it is float16, use bfloat16")
        chosen = torch.multinomial(chances, 1, generator=generator)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0)

    settings = {"logits_processor": [sample], "min_new_tokens": steps, "max_new_tokens": steps}
    with _without_own_settings(model), progress_bar("writing text", count * steps) as bar:
        batches = prompts.split(_TOKENS_WRITTEN_AT_ONCE // length)
        written = [model.generate(each, attention_mask=torch.ones_like(each), **settings) for each in batches]
    return torch.cat(written).cpu()
