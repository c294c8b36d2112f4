"""Datasets that are defined as in a notebook, and the file formats that they read."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import save_file

HEADER = """
import concurrent.futures, datetime, functools, glob, mmap, os, pathlib, queue, random, sqlite3
import subprocess, sys, tempfile, threading, time
import numpy as np, pandas as pd, torch
from contextlib import closing
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file

def read_text(path):
    with open(path) as file:
        return file.read()

class Data(torch.utils.data.Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)
    def __len__(self):
        return 2
    def __getitem__(self, idx):
        return cache.get_or_compute(idx, lambda: self.load_sample(idx))
    def load_sample(self, idx):
"""


def write_database(path, value):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(f"PRAGMA user_version = {value}")


WRITERS = {
    "txt": lambda path, value: path.write_text(str(value)),
    "csv": lambda path, value: path.write_text(f"a\n{value}"),
    "png": lambda path, value: Image.new("L", (2, 2), value).save(path),
    "npy": lambda path, value: np.save(path, [value]),
    "npz": lambda path, value: np.savez(path, a=value),
    "pt": lambda path, value: torch.save(torch.tensor(value), path),
    "safetensors": lambda path, value: save_file({"a": np.array([value])}, path),
    "db": write_database,
}
# The extension of data/0.* and data/1.*, and the body of `load_sample`. No attribute names the files.
READERS = [
    ("txt", "return read_text(f'data/{idx}.txt')"),
    ("txt", "return pathlib.Path('data', f'{idx}.txt').read_bytes()"),
    ("txt", "return read_text(sorted(glob.glob('data/*'))[idx])"),
    ("txt", "return cache.get_or_compute(('inner', idx), lambda: read_text(f'data/{idx}.txt'))"),
    ("txt", "return concurrent.futures.ThreadPoolExecutor(1).submit(read_text, f'data/{idx}.txt').result()"),
    ("csv", "return pd.read_csv(f'data/{idx}.csv').a[0]"),
    ("png", "with Image.open(f'data/{idx}.png') as image: return image.getpixel((0, 0))"),
    ("npy", "return np.load(f'data/{idx}.npy')[0]"),
    ("npy", "return np.load(f'data/{idx}.npy', mmap_mode='r')[0]"),
    ("npz", "with np.load(f'data/{idx}.npz') as archive: return archive['a']"),
    ("pt", "return torch.load(f'data/{idx}.pt')"),
    ("safetensors", "return load_file(f'data/{idx}.safetensors')['a'][0]"),
    ("safetensors", "return load_file(filename=pathlib.Path('data') / f'{idx}.safetensors')['a'][0]"),
    ("safetensors", "return safe_open(os.path.join('data', f'{idx}.safetensors'), 'np').get_tensor('a')[0]"),
    ("txt", "return torch.from_file(f'data/{idx}.txt', size=1, dtype=torch.uint8).item() - ord('0')"),
    (
        "db",
        "with closing(sqlite3.connect(f'data/{idx}.db')) as db: "
        "return db.execute('PRAGMA user_version').fetchone()[0]",
    ),
    (
        "txt",
        "return subprocess.check_output([sys.executable, '-S', '-c', "
        "'import sys; print(open(sys.argv[1]).read())', f'data/{idx}.txt'])",
    ),
]


def write_sample(extension, index, value):
    WRITERS[extension](Path(f"data/{index}.{extension}"), value)


def read_epoch(dataset):
    return [int(dataset[index]) for index in range(2)]


def define_dataset(body, attributes="", source="", cache=None):
    """Return a dataset of two samples whose `load_sample(idx)` runs `body`, through `cache` if given."""
    namespace = {"cache": cache, "__name__": "__main__"}
    exec(f"{HEADER}        {body}\n{source}\ndataset = Data({attributes})", namespace)
    if cache is None:
        namespace["Data"].__getitem__ = namespace["Data"].load_sample
    return namespace["dataset"]
