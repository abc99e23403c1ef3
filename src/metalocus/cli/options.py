"""The flags that several commands share."""

from typing import Annotated

from typer import Option

Device = Annotated[str | None, Option(help="cpu, cuda or mps. [default: the best present]")]
DeviceMap = Annotated[str | None, Option(help="'auto' spreads a large model over several GPUs.")]
