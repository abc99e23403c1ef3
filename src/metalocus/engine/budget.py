"""How many tokens a batch holds unless the user says. It follows sizes alone, not what memory is free, so that a
resumed run repeats its batches."""

import torch

from metalocus.backends.backend import Backend

USUAL = 4096
MOST_BYTES = 2**31  # of keys and values, in a batch that is stretched
ROOMS = 48  # answers' worth, which leaves about 32 rows beside their prompts


def default_budget(backend: Backend) -> int:
    if backend.device.type != "cuda":
        return USUAL
    one_blocks_work = 160 * backend.d_model
    allowed = torch.cuda.get_device_properties(backend.device).total_memory / 8
    return int(min(32768, max(1024, allowed // (_bytes_of_a_token(backend) + one_blocks_work))))


def stretch(backend: Backend, room: int) -> float:
    """By what factor the default grows for answers of `room` tokens.

    A decoding step reads every weight, and so costs nearly as much for 4 rows as for 32.
    """
    if backend.device.type == "cuda":
        return 1
    return max(1, min(ROOMS * room, MOST_BYTES // _bytes_of_a_token(backend)) / USUAL)


def _bytes_of_a_token(backend: Backend) -> int:
    """Its keys and values in float32, at most."""
    return 8 * backend.d_model * backend.n_layers
