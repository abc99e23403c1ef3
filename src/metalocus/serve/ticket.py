"""One request as the model's thread sees it, from its question to its outcome."""

from collections.abc import Callable
from dataclasses import dataclass

from scipy.special import expit

from metalocus.abstain.abstainer import Abstainer
from metalocus.abstain.live import Inquiry, Live
from metalocus.errors import InputError
from metalocus.questions.question import Question
from metalocus.serve.reply import ABSTAINED, ANSWERED, Outcome
from metalocus.serve.request import ChatRequest, Refusal
from metalocus.serve.settings import Settings
from metalocus.serve.wording import Wording

News = str | Outcome | Refusal  # the text so far, or the end


@dataclass(eq=False)
class Call:
    """What the web server's thread hands over. It may set `is_abandoned` at any time."""

    request: ChatRequest
    question: Question
    tell: Callable[[News], None]
    is_abandoned: bool = False


class Ticket:
    """Making one raises a `Refusal` for a call that cannot be asked."""

    def __init__(self, call: Call, abstainer: Abstainer, live: Live, settings: Settings) -> None:
        self.call, self._abstainer, self._live, self._settings = call, abstainer, live, settings
        request, question, session = call.request, call.question, live.session
        if session.text.prompt.shown(question) != question:
            raise Refusal(400, "This abstainer's prompt can show one user message alone.", param="messages")
        try:
            (job,) = live.jobs([question]).values()
        except InputError as error:
            code = "context_length_exceeded" if "context length" in str(error) else None
            raise Refusal(400, str(error), code=code, param="messages") from None
        if len(job.prompt) > settings.max_prompt_tokens:
            message = f"The prompt has {len(job.prompt):,} tokens, and the limit is {settings.max_prompt_tokens:,}."
            raise Refusal(400, message, code="context_length_exceeded", param="messages")

        usual = live.made.max_new_tokens
        allowed = min(max(settings.max_tokens, usual), session.backend.n_ctx - len(job.prompt))
        limit = min(request.limit or usual, allowed)
        # A lower limit only cuts the words short, so the score is still that of the calibrated answer.
        self.inquiry = Inquiry(job, max(limit, usual), request.sampler(session.backend.d_vocab))
        self.cost = session.cost(job.text, live.observer.keep)
        self.is_usual_form = abstainer.was_calibrated_for(question) and not request.has_user_messages_in_a_row
        self._wording, self._told = Wording(session.text, limit, request.stops), ""

    def report(self) -> bool:
        """Tell the caller what is new, and say whether that was the end. No word goes out before the decision."""
        inquiry, wording = self.inquiry, self._wording
        assert inquiry.answer is not None
        if inquiry.score is None:
            if self.call.request.stops and inquiry.limit > self._live.made.max_new_tokens:
                self._end_early_at_a_stop()
            return False
        if inquiry.answer.token_ids:
            wording.follow(inquiry.answer)
        if inquiry.is_withheld or wording.finish_reason:
            self.call.tell(self._outcome(inquiry.score, len(inquiry.answer.token_ids), inquiry.answer.n_tokens))
            return True
        if self.call.request.stream and len(wording.settled) > len(self._told):
            self._told = wording.settled
            self.call.tell(self._told)
        return False

    def leave(self) -> None:
        if self.inquiry.answer:
            self.inquiry.answer.cancel()

    def _end_early_at_a_stop(self) -> None:
        """Past a stop sequence, an answer goes on only as far as calibration's would have, to be scored."""
        answer = self.inquiry.answer
        assert answer is not None
        self._wording.follow(answer)
        if self._wording.is_cut:
            answer.limit = max(self._live.made.max_new_tokens, len(answer.token_ids) + 1)

    def _outcome(self, score: float, n_steps: int, n_generated: int) -> Outcome:
        inquiry, wording, usual = self.inquiry, self._wording, self._live.made.max_new_tokens
        departures = {
            "Calibration was greedy, and this request samples or shifts the logits.": inquiry.sampler is not None,
            "Calibration had another system prompt, or other turns, passages or choices.": not self.is_usual_form,
            "A stop sequence or token limit cut the answer short.": wording.is_cut,
            f"The answer ran past calibration's limit of {usual} tokens.": n_steps > usual,
        }
        reasons = tuple(reason for reason, applies in departures.items() if applies)
        withheld = inquiry.is_withheld
        return Outcome(
            decision=ABSTAINED if withheld else ANSWERED,
            text=self._settings.abstention if withheld else wording.text,
            score=score,
            probability=float(expit(-score)) if self._live.scorer.positions else None,
            certified=self._abstainer.certified and not reasons,
            reasons=reasons,
            prompt_tokens=len(inquiry.job.prompt),
            completion_tokens=n_generated if withheld else wording.n_tokens,
            finish_reason="stop" if withheld else str(wording.finish_reason),
        )
