"""The flags that several commands share."""

from typing import Annotated

from typer import Option

Device = Annotated[str | None, Option(help="cpu, cuda or mps. [default: cuda if present, else cpu]")]
DeviceMap = Annotated[str | None, Option(help="'auto' spreads a large model over several GPUs.")]
