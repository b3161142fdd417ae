"""Finished runs, in one JSON file for each section, so that the command can stop and resume."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dropmessage_kernels.train.results import FORMAT_VERSION, write_json

Record = dict[str, Any]


class Store:
    def __init__(self, path: Path) -> None:
        self.path, self.records = path, []
        if path.exists():
            content = json.loads(path.read_text())
            if content["format"] != FORMAT_VERSION:
                raise ValueError(f"{path} has format {content['format']}, which is not known here")
            self.records = content["records"]

    def get(self, key: Record, compute: Callable[[], Record]) -> Record:
        """The record with these fields. A missing one is computed and saved."""
        for record in self.records:
            if key.items() <= record.items():
                return record
        self.records.append(record := key | compute())
        write_json(self.path, {"records": self.records})
        print(
            self.path.stem, *(v for v in key.values() if v != ""), record.get("val", ""), flush=True
        )
        return record
