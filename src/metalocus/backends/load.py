"""Loading a causal language model as a `TransformerBridge`."""

from pathlib import Path
from typing import Any

import torch

from metalocus.errors import InputError, ModelError
from metalocus.files import checked_path

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    name_or_path: str | Path,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    device_map: str | dict[str, Any] | None = None,
) -> Any:
    """Load a decoder-only model from the Hugging Face Hub or a folder, with its weights unprocessed.

    Args:
        device: CUDA if present, then MPS, then the CPU.
        dtype: bfloat16 on a CUDA device that has it, otherwise float32. Half precision halves the
            memory and costs exactness.
        revision: A branch, tag or commit on the Hub.
        device_map: As in transformers; `"auto"` spreads a model that is too large for one GPU.
    """
    if device is not None and device_map is not None:
        raise InputError("Give device or device_map, not both.")
    place = _device(device)
    precision = _dtype(dtype, place)
    folder = checked_path(name_or_path, "The model's name")
    name = str(folder.absolute() if folder.is_dir() else name_or_path)
    _check_is_causal(name, revision)

    from transformer_lens.model_bridge import TransformerBridge
    from transformers.utils import cached_file

    where = {"device": place} if device_map is None else {"device_map": device_map}
    try:
        model = TransformerBridge.boot_transformers(name, dtype=precision, revision=revision, **where)
    except Exception as error:  # each weight and tokenizer format has its own exception types
        raise ModelError(f"Could not load {name}: {_first_line(error)}") from error
    if not folder.is_dir():  # caches record the commit, which newer transformers no longer keep here
        snapshot = Path(cached_file(name, "config.json", revision=revision)).parent
        model.original_model.config._commit_hash = snapshot.name
    return model.eval()


def _device(device: str | torch.device | None) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    try:
        place = torch.device(device or next(kind for kind, found in present.items() if found))
    except RuntimeError as error:
        raise InputError(f"{device!r} is not a device. Use 'cpu', 'cuda', 'cuda:1' or 'mps'.") from error
    if not present.get(place.type, True):
        raise InputError(
            f"This machine has no {place.type} device that PyTorch can use. Leave device out, or use 'cpu'."
        )
    return place


def _dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if dtype is None:
        return torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported() else torch.float32
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise InputError(f"dtype {name!r} is not supported. Use one of {', '.join(DTYPES)}.")
    return DTYPES[name]


def _check_is_causal(name: str, revision: str | None) -> None:
    """Read the configuration alone, so that a wrong name fails before any weights download."""
    from transformers import AutoConfig

    if Path(name).is_dir() and not (Path(name) / "config.json").is_file():
        raise ModelError(f"{name} has no config.json. Give the folder that save_pretrained() wrote.")
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # the Hub client, its HTTP library and transformers each raise their own
        raise ModelError(
            f"Could not find the model {name!r}. Check the spelling, the revision and your connection; for a gated or "
            f"private model, accept its licence on huggingface.co and run `hf auth login`. ({_first_line(error)})"
        ) from error
    check_decoder_only(config, name)


def check_decoder_only(config: Any, name: str) -> None:
    from transformers.models.auto import modeling_auto as auto

    kind = config.model_type
    if getattr(config, "is_encoder_decoder", False):
        problem = "an encoder-decoder"
    elif kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        problem = "an encoder"
    elif kind in auto.MODEL_MAPPING_NAMES and kind not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        problem = "not a causal language model"
    else:
        return
    raise ModelError(f"{name} is {problem} ({kind}). Use a decoder-only model, such as Llama, Qwen or GPT-2.")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
