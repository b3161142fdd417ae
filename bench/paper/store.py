"""Finished runs, in one JSON file for each section, so that the command can stop and resume."""

import fcntl
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dropmessage_kernels.train.results import FORMAT_VERSION, write_json

Record = dict[str, Any]


class Store:
    """Several processes may share a file."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def records(self) -> list[Record]:
        if not self.path.exists():
            return []
        content = json.loads(self.path.read_text())
        if content["format"] != FORMAT_VERSION:
            raise ValueError(f"{self.path} has format {content['format']}, which is not known here")
        return content["records"]

    def _find(self, key: Record) -> Record | None:
        return next((r for r in self.records if key.items() <= r.items()), None)

    def get(self, key: Record, compute: Callable[[], Record]) -> Record:
        """The record with these fields. A missing one is computed and saved."""
        if found := self._find(key):
            return found
        record, folder = key | compute(), os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if found := self._find(key):
                return found
            write_json(self.path, {"records": [*self.records, record]})
        finally:
            os.close(folder)
        named = [value for name, value in key.items() if value != "" and name != "setup"]
        print(self.path.stem, *named, record.get("val", ""), flush=True)
        return record
