"""Does a language model know, before it speaks, that it does not know, and where?

The names in `__all__` are the public interface. Each is imported on first use, which keeps `--help` quick.
"""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metalocus.abstain.abstainer import Abstainer
    from metalocus.abstain.fit import fit_abstainer
    from metalocus.analysis.entropy import entropy_test
    from metalocus.analysis.features import feature_sweep
    from metalocus.analysis.locality import head_locality
    from metalocus.analysis.probes import probe_sweep
    from metalocus.analysis.tokens import show_tokens, token_sweep
    from metalocus.analysis.variance import variance_sweep
    from metalocus.backends.load import load_model
    from metalocus.cache.cache import Cache
    from metalocus.capturing.activations import activations, to_tokens
    from metalocus.capturing.attention import show_attention
    from metalocus.capturing.capture import capture
    from metalocus.capturing.edited import edit
    from metalocus.errors import MetalocusError, MetalocusWarning
    from metalocus.features.features import Features
    from metalocus.grading.graders import grade
    from metalocus.grading.judge import Judge
    from metalocus.intervene.circuit import find_circuit
    from metalocus.intervene.edges import trace_edges
    from metalocus.intervene.generate import ablate, generate
    from metalocus.intervene.lens import logit_lens
    from metalocus.intervene.neurons import confidence_neurons
    from metalocus.intervene.pairs import make_pairs
    from metalocus.intervene.patch import patch_sweep
    from metalocus.intervene.steer import steer_sweep
    from metalocus.intervene.trace import trace
    from metalocus.questions.load import load_questions
    from metalocus.questions.prompt import Prompt
    from metalocus.questions.question import Question
    from metalocus.sites import Site
    from metalocus.study.check import check
    from metalocus.study.compare import compare
    from metalocus.study.report import report

__version__ = version("metalocus")
__all__ = [
    "Abstainer",
    "Cache",
    "Features",
    "Judge",
    "MetalocusError",
    "MetalocusWarning",
    "Prompt",
    "Question",
    "Site",
    "ablate",
    "activations",
    "capture",
    "check",
    "compare",
    "confidence_neurons",
    "edit",
    "entropy_test",
    "feature_sweep",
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
    "trace_edges",
    "variance_sweep",
]
_HOMES = {
    "generate": "intervene.generate",
    "ablate": "intervene.generate",
    "confidence_neurons": "intervene.neurons",
    "find_circuit": "intervene.circuit",
    "logit_lens": "intervene.lens",
    "trace": "intervene.trace",
    "trace_edges": "intervene.edges",
    "Site": "sites",
    "Features": "features.features",
    "Abstainer": "abstain.abstainer",
    "fit_abstainer": "abstain.fit",
    "entropy_test": "analysis.entropy",
    "token_sweep": "analysis.tokens",
    "show_tokens": "analysis.tokens",
    "head_locality": "analysis.locality",
    "feature_sweep": "analysis.features",
    "probe_sweep": "analysis.probes",
    "variance_sweep": "analysis.variance",
    "Cache": "cache.cache",
    "show_attention": "capturing.attention",
    "activations": "capturing.activations",
    "edit": "capturing.edited",
    "capture": "capturing.capture",
    "make_pairs": "intervene.pairs",
    "patch_sweep": "intervene.patch",
    "steer_sweep": "intervene.steer",
    "MetalocusError": "errors",
    "MetalocusWarning": "errors",
    "load_model": "backends.load",
    "to_tokens": "capturing.activations",
    "grade": "grading.graders",
    "Judge": "grading.judge",
    "load_questions": "questions.load",
    "Prompt": "questions.prompt",
    "Question": "questions.question",
    "check": "study.check",
    "compare": "study.compare",
    "report": "study.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'metalocus' has no attribute {name!r}")
    return getattr(import_module(f"metalocus.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
