"""`metalocus serve`."""

import os
from importlib.util import find_spec
from typing import Annotated

import typer
from typer import Option

from metalocus.cli.options import Device, DeviceMap, Method, MovedModel, RunFolder, TokenBudget, model_for
from metalocus.errors import InputError
from metalocus.serve.settings import API_KEY, FALLBACK_KEY, Settings

_EXTRA = ("fastapi", "uvicorn", "prometheus_client", "openai")


def serve(
    folder: RunFolder,
    method: Method = None,
    host: Annotated[str, Option(help="Any but a loopback address needs a key, or --no-auth.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    abstention: Annotated[str, Option(help="The words of an abstention.")] = Settings.abstention,
    on_doubt: Annotated[
        str, Option(help="abstain, or flag: give a doubtful answer, with the decision 'flagged'.")
    ] = Settings.on_doubt,
    fallback: Annotated[
        str | None, Option(help=f"An OpenAI-compatible base URL for withheld questions. Its key is ${FALLBACK_KEY}.")
    ] = None,
    fallback_model: Annotated[str | None, Option(help="The model to ask there. [default: the caller's choice]")] = None,
    fallback_timeout: Annotated[
        float, Option(help="Seconds to wait for the fallback before abstaining.")
    ] = Settings.fallback_timeout,
    api_key: Annotated[str | None, Option(envvar=API_KEY, help="The key that callers must send.")] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Let other machines call without a key.")] = False,
    max_batch: Annotated[int, Option(help="Requests that are answered together.")] = Settings.max_batch,
    max_queue: Annotated[int, Option(help="Requests that may wait. Any more get status 429.")] = Settings.max_queue,
    max_body_bytes: Annotated[int, Option(help="A larger request gets status 413.")] = Settings.max_body_bytes,
    max_prompt_tokens: Annotated[int, Option(help="A longer prompt gets status 400.")] = Settings.max_prompt_tokens,
    max_tokens: Annotated[int, Option(help="The most that a caller's max_tokens can get.")] = Settings.max_tokens,
    model: MovedModel = None,
    device: Device = None,
    device_map: DeviceMap = None,
    token_budget: TokenBudget = None,
) -> None:
    """Serve a run's model with OpenAI's chat API. In doubt, it abstains or asks another model."""
    given = {name: value for name, value in locals().items() if name in Settings.__dataclass_fields__}
    settings = Settings(**given, fallback_key=os.environ.get(FALLBACK_KEY))
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise InputError(f"The server needs {', '.join(missing)}. Install them with: pip install 'metalocus[serve]'")
    from metalocus.serve.listening import address_of, listen, reserve

    with reserve(host, port, settings, no_auth=no_auth) as reserved:
        from metalocus.serve.app import make_app
        from metalocus.study.folder import open_abstainer, open_drift

        abstainer = open_abstainer(folder, method)
        loaded = model_for(abstainer, model, device, device_map)
        app = make_app(loaded, abstainer, open_drift(folder, abstainer), settings, token_budget)
        promise = "" if abstainer.certified else " It has no certificate from --risk, so no reply is certified."
        typer.echo(f"{abstainer}{promise}")
        if instruction := abstainer.prompt.system:
            typer.echo(f"The model reads this before any system prompt of a client's: {instruction!r}")
        typer.echo(f"Serving at {address_of(reserved)}/v1")
        listen(app, reserved)
