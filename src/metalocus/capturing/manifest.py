"""How a capture is being made, to store with it or to compare with what is stored."""

from collections.abc import Sequence

from metalocus.backends.identity import identify, library_versions
from metalocus.cache.manifest import Manifest
from metalocus.engine.session import Session


def manifest_of(session: Session, sites: Sequence[str], max_new_tokens: int, *, quick: bool = False) -> Manifest:
    backend, text = session.backend, session.text
    identity = identify(backend, reuse=quick)
    return Manifest(
        model=backend.name,
        fingerprint=identity.fingerprint,
        dtype=str(backend.dtype).removeprefix("torch."),
        prompt=text.prompt,
        chat=text.chat,
        rendering=text.digest,
        max_new_tokens=max_new_tokens,
        stop_ids=text.stop_ids,
        sites=list(sites),
        user_hooks=backend.foreign_hooks,
        n_layers=backend.n_layers,
        n_heads=backend.n_heads,
        d_model=backend.d_model,
        device=backend.device.type,
        revision=backend.revision,
        versions=dict(library_versions()),
        behaviour=identity.behaviour,
    )
