"""What stays the same for a replica when its config changes."""

from dataclasses import dataclass

import torch

from distrain.replica.journal import Journal
from distrain.replica.ledger import Ledger
from distrain.replica.peers import Peers
from distrain.replica.timers import Timers
from distrain.settings import Settings


@dataclass(frozen=True)
class Site:
    settings: Settings
    device: torch.device
    peers: Peers
    timers: Timers
    journal: Journal
    ledger: Ledger
