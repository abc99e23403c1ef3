"""Loading a causal language model as a `TransformerBridge`."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from metalocus.backends.boot import boot
from metalocus.backends.checkpoints import (
    WholeCheckpoint,
    auto_class,
    check_decoder_only,
    find_file,
    first_line,
    is_mistral_common,
    is_quantised,
    read_base_config,
    read_config,
    with_adapter,
)
from metalocus.backends.twin import Twin
from metalocus.backends.weights import hash_and_move
from metalocus.errors import InputError, MetalocusError, ModelError
from metalocus.files import checked_path
from metalocus.progress import text_progress_bars

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tekken.json")


def load_model(
    name_or_path: str | Path | nn.Module,
    *,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    device_map: str | dict[str, Any] | None = None,
) -> Any:
    """Load a decoder-only model as a `TransformerBridge`, with its weights unprocessed.

    Args:
        name_or_path: A model or a PEFT adapter, on the Hugging Face Hub or in a folder; or a transformers or PEFT
            model in memory. That object is left as it was, and shares the memory of its weights with the result.
        tokenizer: A tokenizer, or its name or folder. By default, the one that was saved with the model.
        device: CUDA if present, otherwise the CPU. A model in memory stays where it is.
        dtype: bfloat16 on a CUDA device that has it natively, otherwise float32. A model in memory keeps its own.
            Half precision halves the memory and costs exactness.
        revision: A branch, tag or commit on the Hub.
        device_map: As in transformers; `"auto"` fills the GPUs, and keeps the rest of the model in the CPU's memory.

    Example:
        >>> ml.load_model("HuggingFaceTB/SmolLM2-135M-Instruct").cfg.n_layers
        30
    """
    if device is not None and device_map is not None:
        raise InputError("Give device or device_map, not both.")
    place = _device(device)
    precision = _dtype(dtype, place)
    if isinstance(name_or_path, nn.Module):
        if revision is not None or device_map is not None:
            raise InputError("revision and device_map are for a name or a folder, not for a model that is loaded.")
        with _reported(type(name_or_path).__name__):
            twin = Twin(name_or_path)
            twin.convert(None if device is None else place, None if dtype is None else precision)
            name = twin.model.name_or_path or type(twin.model).__name__
            return _from_twin(twin, name, _tokenizer(twin.model.name_or_path if tokenizer is None else tokenizer))

    folder = checked_path(name_or_path, "The model's name")
    name = str(folder.absolute() if folder.is_dir() else name_or_path)
    with _reported(name):
        is_adapter = find_file(name, revision, "adapter_config.json") is not None and not _has_weights(folder)
        load = _from_adapter if is_adapter else _from_checkpoint
        model = load(name, revision, tokenizer, precision, _Placement(place, device_map))
        if device_map is None and place.type != "cpu" and not is_quantised(model.original_model.config):
            hash_and_move(model, place)
        # Caches record the commit, which newer transformers no longer keep here.
        settings = find_file(name, revision, "adapter_config.json" if is_adapter else "config.json")
        model.original_model.config._commit_hash = settings.parent.name if settings and not folder.is_dir() else None
        return model


def random_model(
    name: str, words: Iterable[str], *, device: str | None, dtype: str | None, revision: str | None
) -> Any:
    """A model of this shape with seeded random weights, from its `config.json` alone. Its tokenizer knows `words`."""
    place = _device(device)
    precision = _dtype(dtype, place)
    with _reported(name):
        config = read_config(name, revision)
        vars(config).pop("quantization_config", None)
        with torch.random.fork_rng([place] if place.type == "cuda" else []), place:
            torch.manual_seed(0)
            model = auto_class(config).from_config(config, dtype=precision)
        return _from_twin(Twin(model), name, _word_tokenizer(words, config.get_text_config().vocab_size))


@dataclass(frozen=True)
class _Placement:
    """Where the user wants a model that is read from files."""

    device: torch.device
    device_map: str | dict[str, Any] | None

    def options(self, config: Any) -> dict[str, Any]:
        """For `from_pretrained`. With none, it reads the model to the CPU, from where it is moved later."""
        if self.device_map is None:
            return {"device_map": {"": str(self.device)}} if is_quantised(config) else {}
        if self.device_map in _AUTOMATIC_MAPS and torch.backends.mps.is_available():  # which they would choose
            return {"device_map": self.device_map, "max_memory": {"cpu": psutil.virtual_memory().available}}
        return {"device_map": self.device_map}


def _from_checkpoint(name: str, revision: str | None, tokenizer: Any, dtype: torch.dtype, placement: _Placement) -> Any:
    from transformers.utils import is_mistral_common_available

    config = read_config(name, revision)
    if tokenizer is not None:
        tokenizer = _tokenizer(tokenizer)
    elif is_mistral_common_available() and is_mistral_common(saved := _tokenizer(name, revision)):
        tokenizer = saved  # TransformerLens cannot load this kind itself
    where = placement.options(config) or {"device": "cpu"}
    return boot(name, config, tokenizer, model_class=WholeCheckpoint, dtype=dtype, revision=revision, **where)


def _from_adapter(name: str, revision: str | None, tokenizer: Any, dtype: torch.dtype, placement: _Placement) -> Any:
    base_name, base_revision, config = read_base_config(name, revision)
    options = {"dtype": dtype, "attn_implementation": "eager"} | placement.options(config)
    base = WholeCheckpoint.from_pretrained(base_name, config=config, revision=base_revision, **options)
    model = with_adapter(base, name, revision)
    if tokenizer is not None:
        tokenizer = _tokenizer(tokenizer)
    elif find_file(name, revision, *_TOKENIZER_FILES):
        tokenizer = _tokenizer(name, revision)
    else:
        tokenizer = _tokenizer(base_name, base_revision)
    return _from_twin(Twin(model), name, tokenizer)


def _from_twin(twin: Twin, name: str, tokenizer: Any) -> Any:
    model, config = twin.model, twin.model.config
    check_decoder_only(config, name)
    # As TransformerLens sets up a model that it loads itself.
    model.set_attn_implementation("eager")
    config.output_attentions = config.return_dict = True
    config.architectures = [cls.__name__ for cls in type(model).__mro__]
    place = {} if getattr(model, "hf_device_map", None) else {"device": model.device}
    bridge = boot(name, config, tokenizer, hf_model=model, **place)
    config.architectures, bridge.cfg.dtype = [bridge.cfg.architecture], model.dtype
    twin.hand_over(bridge)
    return bridge


def _tokenizer(given: Any, revision: str | None = None) -> Any:
    """A tokenizer of our own. It has no `name_or_path`, so that its own choice of a BOS stands."""
    from transformers import AutoTokenizer, PreTrainedTokenizerBase

    if isinstance(given, PreTrainedTokenizerBase):
        tokenizer = copy.deepcopy(given)
    elif isinstance(given, str | Path):
        try:
            tokenizer = AutoTokenizer.from_pretrained(given, revision=revision, trust_remote_code=False)
        except Exception as error:  # the Hub client and each format raise their own
            where = f" at {given} ({first_line(error)})" if given else ""
            raise ModelError(f"Found no tokenizer{where}. Pass it as load_model(model, tokenizer=...).") from error
    else:
        raise InputError(f"tokenizer must be a transformers tokenizer, or its name, not {type(given).__name__}.")
    tokenizer.name_or_path = ""
    return tokenizer


def _word_tokenizer(words: Iterable[str], size: int) -> Any:
    """A token for each of `words`, and made-up ones up to `size`."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = list(dict.fromkeys(["<unk>", "<s>", "</s>", *words, *(f"word{number}" for number in range(size))]))
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(names[:size])}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def _has_weights(folder: Path) -> bool:
    """Whether a whole model lies in the folder. transformers then adds an adapter that lies beside it."""
    return any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


@contextmanager
def _reported(name: str) -> Iterator[None]:
    """The libraries' progress and errors, as metalocus reports its own."""
    try:
        with text_progress_bars():
            yield
    except MetalocusError:
        raise
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"{name} does not fit on the device. Use dtype='bfloat16', device_map='auto' or a quantised checkpoint."
        ) from error
    except Exception as error:  # each weight and tokenizer format has its own exception types
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        raise ModelError(f"Could not load {name}: {reason}") from error


def _device(device: str | torch.device | None) -> torch.device:
    """MPS is used only on request: TransformerLens knows of no PyTorch release that is free of silent errors there."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    try:
        place = torch.device(device or ("cuda" if present["cuda"] else "cpu"))
    except RuntimeError as error:
        raise InputError(f"{device!r} is not a device. Use 'cpu', 'cuda', 'cuda:1' or 'mps'.") from error
    if not present.get(place.type, True):
        raise InputError(
            f"This machine has no {place.type} device that PyTorch can use. Leave device out, or use 'cpu'."
        )
    return place


def _dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if dtype is None:
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise InputError(f"dtype {name!r} is not supported. Use one of {', '.join(DTYPES)}.")
    return DTYPES[name]
