"""Does a language model know, before it speaks, that it does not know, and where?

The names in `__all__` are the public interface. Each is imported on first use, which keeps `--help` quick.
"""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metalocus.abstain.abstainer import Abstainer
    from metalocus.abstain.fit import fit_abstainer
    from metalocus.analysis.along import token_sweep
    from metalocus.analysis.entropy import entropy_test
    from metalocus.analysis.locality import head_locality
    from metalocus.analysis.probes import probe_sweep
    from metalocus.analysis.tokens import show_tokens
    from metalocus.analysis.variance import variance_sweep
    from metalocus.backends.load import load_model
    from metalocus.cache.cache import Cache
    from metalocus.capturing.attention import show_attention
    from metalocus.capturing.capture import capture
    from metalocus.causal.pairs import make_pairs
    from metalocus.causal.patch import patch_sweep
    from metalocus.causal.steer import steer_sweep
    from metalocus.causal.trace import trace
    from metalocus.engine.session import to_tokens
    from metalocus.errors import MetalocusError, MetalocusWarning
    from metalocus.explain.circuit import find_circuit
    from metalocus.explain.intervene import ablate, generate
    from metalocus.explain.lens import logit_lens
    from metalocus.explain.neurons import confidence_neurons
    from metalocus.questions.grading import grade
    from metalocus.questions.load import load_questions
    from metalocus.questions.prompt import Prompt
    from metalocus.questions.question import Question
    from metalocus.sites import Site
    from metalocus.study.compare import compare
    from metalocus.study.report import report

__version__ = version("metalocus")
__all__ = [
    "Abstainer",
    "Cache",
    "MetalocusError",
    "MetalocusWarning",
    "Prompt",
    "Question",
    "Site",
    "ablate",
    "capture",
    "compare",
    "confidence_neurons",
    "entropy_test",
    "find_circuit",
    "fit_abstainer",
    "generate",
    "grade",
    "head_locality",
    "load_model",
    "load_questions",
    "logit_lens",
    "make_pairs",
    "patch_sweep",
    "probe_sweep",
    "report",
    "show_attention",
    "show_tokens",
    "steer_sweep",
    "to_tokens",
    "token_sweep",
    "trace",
    "variance_sweep",
]
_HOMES = {
    "generate": "explain.intervene",
    "ablate": "explain.intervene",
    "confidence_neurons": "explain.neurons",
    "find_circuit": "explain.circuit",
    "logit_lens": "explain.lens",
    "trace": "causal.trace",
    "Site": "sites",
    "Abstainer": "abstain.abstainer",
    "fit_abstainer": "abstain.fit",
    "entropy_test": "analysis.entropy",
    "token_sweep": "analysis.along",
    "show_tokens": "analysis.tokens",
    "head_locality": "analysis.locality",
    "probe_sweep": "analysis.probes",
    "variance_sweep": "analysis.variance",
    "Cache": "cache.cache",
    "show_attention": "capturing.attention",
    "capture": "capturing.capture",
    "make_pairs": "causal.pairs",
    "patch_sweep": "causal.patch",
    "steer_sweep": "causal.steer",
    "MetalocusError": "errors",
    "MetalocusWarning": "errors",
    "load_model": "backends.load",
    "to_tokens": "engine.session",
    "grade": "questions.grading",
    "load_questions": "questions.load",
    "Prompt": "questions.prompt",
    "Question": "questions.question",
    "compare": "study.compare",
    "report": "study.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'metalocus' has no attribute {name!r}")
    return getattr(import_module(f"metalocus.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
