"""Real Ray actors that serve one test after another, as a new one takes seconds to import torch."""

from distrain import DistrainError
from distrain.workers.actors import ActorGroup
from distrain.workers.member import Member


class LentGroup(ActorGroup):
    def __init__(self, settings, idle):
        self._idle = None
        super().__init__(settings, None)
        self._idle = idle

    def reuse(self, settings):
        self._settings, self._is_broken, self._crew.timeout_s = (
            settings,
            False,
            settings.stall_timeout_s,
        )
        try:
            self._boot()
        except BaseException:
            self.shutdown()
            raise
        return self

    def shutdown(self, force=False):
        try:
            if self._idle is not None and len(self._places) == len(self._ranks):
                answers = self._crew.ask(self._ranks, Member.close, limit_s=5)
                if len(answers.results) == len(self._ranks):
                    self._idle.append(self)
                    return
        except DistrainError:
            pass
        super().shutdown(force=True)


class WorkerPool:
    def __init__(self):
        self._idle = {}

    def lend(self, settings):
        idle = self._idle.setdefault(settings.num_workers, [])
        return idle.pop().reuse(settings) if idle else LentGroup(settings, idle)

    def close(self):
        for idle in self._idle.values():
            while idle:
                ActorGroup.shutdown(idle.pop(), force=True)
