"""The model's thread. Between tokens it takes in new calls, and lets go of those that ended or left."""

import logging
from collections import deque
from queue import SimpleQueue
from threading import Thread

from metalocus.abstain.abstainer import Abstainer
from metalocus.abstain.live import Live
from metalocus.errors import MetalocusError
from metalocus.serve.request import Refusal
from metalocus.serve.settings import Settings
from metalocus.serve.ticket import Call, Ticket

log = logging.getLogger("metalocus.serve")
GATHERING = 3  # tokens after one group has joined, during which the next one gathers


class Batcher(Thread):
    """It alone touches the model and its tokenizer."""

    def __init__(self, abstainer: Abstainer, live: Live, settings: Settings) -> None:
        super().__init__(name="metalocus model", daemon=True)
        self.abstainer, self.live, self.settings = abstainer, live, settings
        self._inbox: SimpleQueue[Call | None] = SimpleQueue()
        self._waiting: deque[Ticket] = deque()
        self.running: list[Ticket] = []
        self.n_decoded = 0
        self._steps_since_joining = 0

    @property
    def n_waiting(self) -> int:
        return self._inbox.qsize() + len(self._waiting)

    def submit(self, call: Call) -> None:
        self._inbox.put(call)

    def close(self) -> None:
        self._inbox.put(None)
        self.join()

    def run(self) -> None:
        with self.live.session.backend.evaluating():
            while self._take_calls():
                try:
                    self._step()
                except Exception as error:  # the rows share a pass, so all of them are lost; the server is not
                    self._fail([ticket.call for ticket in self.running], error)
                    self.running = []
                if not self.running:
                    self.live.clear()

    def _take_calls(self) -> bool:
        """Those that are there now, so that no flood holds up the batch. False once the server has closed."""
        is_idle = not (self.running or self._waiting)
        for _ in range(self._inbox.qsize() or int(is_idle)):
            if (call := self._inbox.get()) is None:
                return False
            if call.is_abandoned:
                continue
            try:
                self._waiting.append(Ticket(call, self.abstainer, self.live, self.settings))
            except Refusal as refusal:
                call.tell(refusal.with_traceback(None))
            except Exception as error:
                self._fail([call], error)
        return True

    def _step(self) -> None:
        self._let_go([ticket for ticket in self.running if ticket.call.is_abandoned])
        if self._is_time_to_join() and (joining := self._next_to_join()):
            self.running, self._steps_since_joining = self.running + joining, 0
            self.live.admit([ticket.inquiry for ticket in joining])
            self._show_drift(joining)
            self._report(joining)
        if self.running:
            self.n_decoded += len(self.running)
            self.live.advance()
            self._steps_since_joining += 1
            self._report(self.running)

    def _is_time_to_join(self) -> bool:
        """Prompts take a pass of their own, which reads every weight and holds up all rows, however few they are."""
        return not self.running or self._steps_since_joining >= GATHERING

    def _next_to_join(self) -> list[Ticket]:
        """In order of arrival, for as long as the rows, each as wide as the widest, fit the token budget."""
        self._waiting = deque(ticket for ticket in self._waiting if not ticket.call.is_abandoned)
        rows, budget = list(self.running), self.live.session.budget_for(self.live.made.max_new_tokens)
        while self._waiting and len(rows) < self.settings.max_batch:
            widest = max(ticket.cost for ticket in (*rows, self._waiting[0]))
            if rows and (len(rows) + 1) * widest > budget:
                break
            rows.append(self._waiting.popleft())
        return rows[len(self.running) :]

    def _show_drift(self, tickets: list[Ticket]) -> None:
        """A call of another form is not certified anyway, and must not ring the alarm for the rest."""
        for ticket in tickets:
            if self.live.drift is not None and ticket.is_usual_form and ticket.inquiry.readings is not None:
                self.live.drift.record(ticket.inquiry.readings[None])

    def _report(self, tickets: list[Ticket]) -> None:
        self._let_go([ticket for ticket in tickets if ticket.report()])

    def _let_go(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.leave()
        self.running = [ticket for ticket in self.running if ticket not in tickets]

    @staticmethod
    def _fail(calls: list[Call], error: Exception) -> None:
        log.error("The model failed on %d requests.", len(calls), exc_info=error)
        cause = str(error) if isinstance(error, MetalocusError) else "The server's log has the cause."
        for call in calls:
            call.tell(Refusal(500, f"The model failed. {cause}"))
