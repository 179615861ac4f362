"""How long the runtime waits for things, apart from the user's ``timeout_s``."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Waits:
    start_s: float = 120.0  # for the workers that the group needs
    optional_start_s: float = 10.0  # for an elastic group's further ones, which can also join later
    straggler_s: float = 25.0  # for a survivor to come out of a call that has failed
    failure_s: float = 0.5  # for the other answers, once the cause of a failure is known
    lost_contact_s: float = 5.0  # for a cause, once a rank has timed out in a collective
    probe_s: float = 1.0  # for a worker's second thread
    exit_s: float = 2.0
    poll_s: float = 0.1
