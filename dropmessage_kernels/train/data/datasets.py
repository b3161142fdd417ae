"""The built-in data sets. The data folder is written to only when files are missing from it."""

import contextlib
import shutil
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.hub import download_url_to_file
from torch_geometric import datasets
from torch_geometric.utils import cumsum, to_undirected

from ..generated import communities
from .record import Molecules, NodeData, Split

OGB_URL = "https://snap.stanford.edu/ogb/data"
_DRIVE_URL = "https://drive.usercontent.google.com/download?confirm=t&id="
_PLANETOID = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}
_CONNECT_SECONDS = 10
_BOND_FEATURES = "raw/edge-feat.csv.gz"


@contextlib.contextmanager
def _downloading(folder: Path, missing: list[str], origin: str) -> Iterator[Path]:
    """A scratch folder, so that an interrupted download leaves nothing behind."""
    timeout = socket.getdefaulttimeout()
    try:
        socket.setdefaulttimeout(_CONNECT_SECONDS)
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            for file in filter(lambda file: Path(scratch, file).exists(), missing):
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(Path(scratch, file), folder / file)
    except Exception as error:  # of HTTP, of sockets, and of archives
        raise FileNotFoundError(
            f"{folder} lacks {', '.join(missing)}, and the download failed ({error}). "
            f"Get them from {origin} and put them there, or pass another --data-dir"
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def _from_pyg(dataset: Any, root: Path, *name: str) -> Any:
    with tempfile.TemporaryDirectory() as processed:

        class Reader(dataset):
            processed_dir = processed

            def _download(self) -> None:  # PyG's own would make the folder first, and wait long
                self.log, folder = False, Path(self.raw_dir)
                files = [Path(path).name for path in self.raw_paths if not Path(path).exists()]
                url = getattr(self, "url", None)
                with _downloading(folder, files, url or "PyG's Flickr data set") as scratch:
                    for file in files:
                        on_drive = getattr(self, f"{Path(file).stem}_id", "")
                        source = f"{url}/{file}" if url else _DRIVE_URL + on_drive
                        download_url_to_file(source, str(scratch / file), progress=False)

        return Reader(str(root), *name)[0]


def _node_data(name: str, data: Any, x: Tensor, metric: str = "accuracy") -> NodeData:
    masks = (data[f"{part}_mask"].view(len(x), -1).unbind(1) for part in Split._fields)
    splits = [Split.of_masks(*three) for three in zip(*masks, strict=True)]
    return NodeData(name, name, data.edge_index, x, data.y, splits, metric)


def _read_numbers(path: Path, dtype: str) -> Tensor:
    return torch.tensor(pd.read_csv(path, header=None, dtype=dtype).to_numpy()).contiguous()


def _from_ogb(root: Path, name: str, archive: str, split: str, raw: dict[str, str]) -> list[Tensor]:
    """OGB's raw files, each with its dtype, and then the three parts of its split."""
    folder, url = root / name.replace("-", "_"), f"{OGB_URL}/{archive}.zip"
    files = {f"raw/{file}.csv.gz": dtype for file, dtype in raw.items()}
    files |= {f"split/{split}/{part}.csv.gz": "int64" for part in ("train", "valid", "test")}
    missing = [file for file in (*files, _BOND_FEATURES) if not (folder / file).exists()]
    if set(missing) & set(files):
        with _downloading(
            folder, [f for f in missing if f in files or "mol" in name], url
        ) as scratch:
            download_url_to_file(url, str(scratch / "all.zip"), progress=False)
            shutil.unpack_archive(scratch / "all.zip", scratch)
            shutil.copytree(scratch / Path(archive).name, scratch, dirs_exist_ok=True)
    return [_read_numbers(folder / file, dtype) for file, dtype in files.items()]


def _arxiv(root: Path) -> NodeData:
    raw = {"edge": "int64", "node-feat": "float32", "node-label": "int64"}
    edges, x, y, *split = _from_ogb(root, "ogbn-arxiv", "nodeproppred/arxiv", "time", raw)
    edge_index, splits = to_undirected(edges.t()), [Split(*map(torch.flatten, split))]
    return NodeData("ogbn-arxiv", "ogbn-arxiv", edge_index, x, y.flatten(), splits)


def _molecules(root: Path, name: str) -> Molecules:
    archive = f"graphproppred/csv_mol_download/{name.removeprefix('ogbg-mol')}"
    raw = dict.fromkeys(["edge", "node-feat", "num-node-list", "num-edge-list"], "int32")
    bonds, x, atom_counts, bond_counts, y, *split = _from_ogb(
        root, name, archive, "scaffold", raw | {"graph-label": "float32"}
    )
    ptrs = [cumsum(counts.flatten().long()) for counts in (atom_counts, bond_counts)]
    metric = "roc_auc" if name == "ogbg-molhiv" else "average_precision"
    path = root / name.replace("-", "_") / _BOND_FEATURES
    kinds = _read_numbers(path, "int8") if path.exists() else None
    parts = Split(*map(torch.flatten, split))
    return Molecules(name, name, x, bonds.t(), ptrs[0], ptrs[1], y, parts, metric, kinds)


def load_dataset(name: str, root: Path) -> NodeData | Molecules:
    if name in _PLANETOID:
        data = _from_pyg(datasets.Planetoid, root, _PLANETOID[name])
        normalised = torch.nn.functional.normalize(data.x, p=1)
        return replace(_node_data(name, data, normalised), raw_x=data.x)
    if name == "flickr":
        data = _from_pyg(datasets.Flickr, root / "Flickr")
        return _node_data(name, data, data.x)
    if name == "tolokers":
        data = _from_pyg(datasets.HeterophilousGraphDataset, root, "Tolokers")
        x = data.x.double() - data.x.double().nanmean(dim=0)
        x = (x / x.square().nanmean(dim=0).sqrt()).nan_to_num(0, 0, 0).float()
        return _node_data(name, data, x, "roc_auc")
    return _arxiv(root) if name == "ogbn-arxiv" else _molecules(root, name)


def generated_dataset() -> NodeData:
    edge_index, x, y = communities(nodes=20_000, edges=200_000, width=64, classes=8)
    return NodeData("a generated graph", "generated", to_undirected(edge_index), x, y)
