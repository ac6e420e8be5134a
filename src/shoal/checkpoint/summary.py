"""What `shoal inspect` says of a checkpoint."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from shoal.checkpoint import folder
from shoal.checkpoint.codec import dtype_name
from shoal.checkpoint.files import size_of
from shoal.checkpoint.reader import Checkpoint


def summarise(path: Path, list_tensors: bool) -> Iterator[str]:
    if earlier := folder.checkpoints(path)[:-1]:
        yield f"Earlier:     {', '.join(each.name for each in earlier)}"
    checkpoint = Checkpoint.newest_in(path)
    manifest, model = checkpoint.manifest, checkpoint.manifest["model"]
    forms = {
        name: checkpoint.form(f"model/{name}") for name in model["parameters"] | model["buffers"]
    }
    sizes: Counter[str] = Counter()
    for name in manifest["tensors"]:
        sizes[name.partition("/")[0]] += size_of(checkpoint.form(name))
    count = sum(math.prod(forms[name][1]) for name in model["parameters"])
    yield f"Checkpoint:  {checkpoint.directory} (format {manifest['version']})"
    yield f"Step:        {manifest['progress']['steps']}"
    ranks = f"{len(manifest['random'])} data ranks"
    yield f"Saved by:    {manifest.get('imported_from', ranks)}"
    yield f"Parameters:  {count:,} in {len(model['parameters'])} tensors"
    yield f"Optimizers:  {', '.join(each['class'] for each in manifest['optimizers']) or 'none'}"
    yield f"Bytes:       {', '.join(f'{kind} {size:,}' for kind, size in sizes.items())}"
    for name, (dtype, shape) in forms.items() if list_tensors else ():
        yield f"  {name}  {dtype_name(dtype)}  {list(shape)}"
    checkpoint.verify()
    yield "Checksums:   all match"
