"""TensorBoard's events among a run folder's logs."""

import struct
import time
from pathlib import Path
from typing import Any

from distrain.fit.log_files import BOARDS, LogFiles
from distrain.loggers import TensorBoardLogger


class Board(TensorBoardLogger):
    """Is its own writer, since tensorboardX's can write only to a path."""

    def __init__(self, files: LogFiles, purge_step: int) -> None:
        now = time.time_ns()
        self._files, self._name = files, f"{BOARDS}/events.out.tfevents.{now // 10**9}.{now}"
        super().__init__(Path(BOARDS), purge_step)

    def _new_writer(self, folder: Path) -> Any:
        self.write_event(self._event(wall_time=time.time(), file_version="brain.Event:2"))
        return self

    def write_event(self, event: Any) -> None:
        """As a TFRecord: a length and the data, each with its checksum."""
        from tensorboardX.record_writer import masked_crc32c

        data = event.SerializeToString()
        parts = (struct.pack("<Q", len(data)), data)
        record = b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
        self._files.append(self._name, record)

    def flush(self) -> None:
        pass
