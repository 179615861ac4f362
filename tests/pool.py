"""Real Ray actors that serve one test after another, as a new one takes seconds to import torch."""

from distrain.runtime.agent import WorkerAgent
from distrain.runtime.supervisor import Supervisor


class LentGroup(Supervisor):
    def __init__(self, settings, idle):
        self._idle = None
        super().__init__(settings, None)
        self._idle = idle

    def reuse(self, settings):
        self._settings = self._roster.settings = settings
        self._is_broken, self._roster.recipe = False, None
        try:
            for seat in self._roster.seats:
                self._roster.boot(seat)
            self._join(self._require(len(self._roster.seats)))
        except BaseException:
            super().shutdown(force=True)
            raise
        return self

    def shutdown(self, force=False):
        if self._idle is not None and not self._lost and not self._is_state_lost:
            answers = self._crew.ask(self._crew.ranks, WorkerAgent.close, limit_s=5)
            if len(answers.results) == self.num_workers:
                self._idle.append(self)
                return
        super().shutdown(force=True)


class WorkerPool:
    def __init__(self):
        self._idle = {}

    def lend(self, settings):
        if settings.spare_workers or settings.min_workers < settings.max_workers:
            return Supervisor(settings, None)
        idle = self._idle.setdefault(settings.num_workers, [])
        return idle.pop().reuse(settings) if idle else LentGroup(settings, idle)

    def close(self):
        for idle in self._idle.values():
            while idle:
                Supervisor.shutdown(idle.pop(), force=True)
