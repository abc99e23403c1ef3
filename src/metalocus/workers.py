"""The processes that share one study under `accelerate launch` or `torchrun`."""

import os
from dataclasses import dataclass
from typing import Any, TypeVar

from metalocus.progress import ProgressBar

T = TypeVar("T")


@dataclass(frozen=True)
class Workers:
    """This process's place among the others. `Workers()` works alone."""

    state: Any = None

    @classmethod
    def launched(cls, device: str | None) -> "Workers":
        """Join the launcher's other processes, if there are any."""
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return cls()
        from datetime import timedelta

        # Loading a model imports this module, whose default arguments keep hold of any process group that exists by
        # then. The group's threads would outlive `leave`, and could abort the process as it exits. So it comes first.
        import torch.distributed.nn
        from accelerate import PartialState

        # Processes meet only between stages, and one may have hours more work than another.
        return cls(PartialState(cpu=device == "cpu" or not torch.cuda.is_available(), timeout=timedelta(days=7)))

    @property
    def leads(self) -> bool:
        return self.state is None or self.state.is_main_process

    @property
    def count(self) -> int:
        return 1 if self.state is None else self.state.num_processes

    @property
    def device(self) -> str | None:
        return None if self.state is None else str(self.state.device)

    def progress(self, **options: Any) -> ProgressBar:
        """The leader's bar. Passing `disable=False` would override the user's TQDM_DISABLE."""
        return ProgressBar(**options) if self.leads else ProgressBar(disable=True)

    def share(self, work: list[T]) -> list[T]:
        """This process's part of a list that every process holds."""
        return work if self.state is None else work[self.state.process_index :: self.state.num_processes]

    def gather(self, items: list[T]) -> list[T]:
        """Every process's items, once all have arrived."""
        if self.state is None:
            return items
        from accelerate.utils import gather_object

        return gather_object(items)

    def from_leader(self, value: T) -> T:
        """The leader's value, in every process."""
        return self.gather([value] if self.leads else [])[0]

    def wait(self) -> None:
        self.gather([])

    def leave(self) -> None:
        if self.state is not None:
            self.state.destroy_process_group()
