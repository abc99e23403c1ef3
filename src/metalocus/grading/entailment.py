"""A pretrained model that says whether one text entails another."""

import hashlib
import threading
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from metalocus.errors import ModelError
from metalocus.grading.memo import memo_of
from metalocus.progress import ProgressBar, text_progress_bars

Pair = tuple[str, str]
"""A premise and a hypothesis."""

_MOST_TOKENS = 512  # of a pair
_TOKEN_BUDGET = {"cpu": 1024, "cuda": 16_384}  # of a batch


class Chances(NamedTuple):
    """The probabilities that a premise entails a hypothesis, and that it contradicts it."""

    entails: float
    contradicts: float


class EntailmentModel:
    """A sequence classifier from the Hub or a folder, one of whose labels is "entailment"."""

    def __init__(self, name: str) -> None:
        try:
            with text_progress_bars():
                self._tokenizer = AutoTokenizer.from_pretrained(name)
                model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ModelError(f"The entailment model {name!r} cannot be loaded: {cause}") from error
        self._columns = {label.lower(): column for column, label in model.config.id2label.items()}
        if "entailment" not in self._columns:
            raise ModelError(f"{name!r} is no entailment model: its labels are {list(self._columns)[:5]}.")
        last_weights = b"".join(weight.detach().numpy().tobytes() for weight in list(model.parameters())[-2:])
        self._identity = [name, hashlib.sha256(last_weights).hexdigest()]  # a folder's weights may be replaced
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = model.to(self._device).eval()
        self._lock = threading.Lock()  # the tokenizer's settings change with each call
        self.most_tokens = min(self._tokenizer.model_max_length, _MOST_TOKENS)

    def pieces(self, text: str, size: int) -> list[str]:
        """The text, cut into pieces of at most `size` tokens, each of which overlaps the next by an eighth."""
        if len(starts := self._token_starts(text, size)) <= size:
            return [text]
        firsts, starts = range(0, len(starts) - size // 8, size - size // 8), [*starts, len(text)]
        return [text[starts[first] : starts[min(first + size, len(starts) - 1)]].strip() for first in firsts]

    def ending(self, text: str, size: int) -> str:
        """The text's last `size` tokens."""
        starts = self._token_starts(text, size)
        return text[starts[-size] :].strip() if len(starts) > size else text

    def chances(self, pairs: Iterable[Pair]) -> dict[Pair, Chances]:
        """Each distinct pair is read once, and each batch's results are kept on disk as they come."""
        pairs = list(dict.fromkeys(pairs))
        with self._lock, memo_of(self._identity) as memo:
            found = memo.recall(pairs)
            new = [pair for pair in pairs if pair not in found]
            with ProgressBar(total=len(new), desc="Reading for meaning", unit=" pairs", delay=1) as progress:
                for batch in self._batches(new):
                    results = dict(zip(batch, self._read(batch), strict=True))
                    memo.keep(results)
                    found |= results
                    progress.update(len(batch))
        return {pair: Chances(*result) for pair, result in found.items()}

    def _token_starts(self, text: str, enough: int) -> list[int]:
        """Where each token begins; nothing for a text too short to have `enough` of them."""
        if len(text.encode()) < enough:
            return []
        with self._lock:
            tokens = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [start for start, _ in tokens["offset_mapping"]]

    def _batches(self, pairs: list[Pair]) -> Iterator[list[Pair]]:
        """Of pairs of nearly one length, the longest first, so that little is padding."""
        lengths = {pair: self._encode([pair])["input_ids"].shape[1] for pair in pairs}
        ordered = sorted(pairs, key=lengths.__getitem__, reverse=True)
        start = 0
        while start < len(ordered):
            size = max(_TOKEN_BUDGET[self._device] // lengths[ordered[start]], 1)
            yield ordered[start : start + size]
            start += size

    def _encode(self, pairs: list[Pair]) -> dict[str, torch.Tensor]:
        premises, hypotheses = map(list, zip(*pairs, strict=True))
        options = {"padding": True, "truncation": True, "max_length": self.most_tokens, "return_tensors": "pt"}
        return self._tokenizer(premises, hypotheses, **options)

    @torch.inference_mode()
    def _read(self, pairs: list[Pair]) -> list[Chances]:
        inputs = {name: tensor.to(self._device) for name, tensor in self._encode(pairs).items()}
        rows = self._model(**inputs).logits.softmax(-1).tolist()
        entails, contradicts = self._columns["entailment"], self._columns.get("contradiction")
        return [Chances(row[entails], 0.0 if contradicts is None else row[contradicts]) for row in rows]


entailment_model = cache(EntailmentModel)
"""Loads each model once for the process."""
