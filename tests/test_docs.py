"""Runs every Python snippet of the docs, a page's in order, with tiny stand-ins for its names."""

import contextlib
import json
import re
from pathlib import Path

import numpy
import pytest
import safetensors.numpy
import torch
import torch.distributed as dist

import shoal
from tests.reference import adamw, gpt, mlp, tokens
from tests.tensor.test_tensor import lively

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SMALLER = {"pipeline=4": "pipeline=2", "devices=8": "devices=2", "num_workers=8": "num_workers=0"}
STARTS_RANKS = {"running", "planning"}


def snippets(page):
    text = PAGES[page].read_text()
    for large, small in SMALLER.items():
        text = text.replace(large, small)
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def points(count=16):
    inputs = torch.randn(count, 5, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


def with_engine(model, **options):
    return {"model": model, "engine": shoal.Engine(model, adamw(model), shoal.Config(**options))}


def unwrapped(model):
    return {"model": model, "optimizer": adamw(model), "config": shoal.Config()}


def on_first_rank(work):
    if dist.get_rank() == 0:
        work()
    dist.barrier()


def checkpoints():
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.test_transformers import build

    names = with_engine(mlp(), zero=3)
    yield names | {"dataset": points(), "loss_fn": shoal.losses.classification, "best": 0.0}
    directory, weights = names["engine"].save("saved").result(), names["engine"].full_state_dict()
    on_first_rank(lambda: build("gpt2").save_pretrained("openai-community/gpt2"))
    yield {"AutoConfig": AutoConfig, "AutoModelForCausalLM": AutoModelForCausalLM}
    found = yield {"directory": directory, "name": "3.weight"}
    assert (found["weight"] == weights["3.weight"].numpy()).all()


def images():
    from PIL import Image

    def draw():
        for split in ("train", "val"):
            Path(f"imagenet/{split}/cat").mkdir(parents=True)
            for index in range(2):
                Image.new("RGB", (9, 9)).save(f"imagenet/{split}/cat/{index}.png")

    on_first_rank(draw)
    found = yield with_engine(torch.nn.Conv2d(3, 2, 8, stride=8), average=0.9)
    batch, metrics = torch.ones(2, 3, 8, 8), lambda model, batch: model(batch).mean()
    found["engine"].train_step(batch, metrics)
    yield {"batches": [batch], "metrics": metrics}


def models():
    with torch.device("meta"):
        model = mlp()
    yield unwrapped(model)


def sparse():
    yield with_engine(lively(gpt)())
    yield unwrapped(mlp(64)) | {"dataset": points()}


def switching():
    import lightning
    import transformers

    from tests.integrations.test_trainer import join_as_accelerate_expects, llama, rows

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            self.trainer.should_stop = True
            return shoal.losses.classification(self.net, batch)[0]

        def configure_optimizers(self):
            return adamw(self)

    yield {}
    join_as_accelerate_expects()
    args = transformers.TrainingArguments("out", max_steps=1, use_cpu=True)
    yield {"model": llama(), "args": args, "data": rows(16, 0)}
    (module := Module()).net = mlp()
    loader = torch.utils.data.DataLoader(points(), 8)
    yield {"lightning": lightning, "module": module, "loader": loader}
    names = unwrapped(mlp()) | {"dataset": points(), "criterion": torch.nn.CrossEntropyLoss()}
    yield names | {"scheduler": torch.optim.lr_scheduler.StepLR(names["optimizer"], 2)}


def tensor():
    from tests.test_transformers import build

    yield unwrapped(build("llama"))
    found = yield {}
    shoal.Engine(gpt(), None, found["config"])


def training():
    pairs = [points()[:3], points()[3:8]]
    yield with_engine(mlp()) | {"micro_batches": pairs, "criterion": torch.nn.CrossEntropyLoss()}
    yield {"teacher": mlp(9), "batch": pairs[0]}
    found = yield {"test_set": points()}
    assert len(found["result"]["predicted"]) == 16


def planning():
    yield {"make_model": gpt, "model": gpt(), "batch": tokens(0)}
    yield {"batches": [tokens(0)]}


# For each page, a generator of the names that each snippet needs. It is sent what they then hold.
STAND_INS = {
    **{each.__name__: each for each in (checkpoints, images, models, sparse, switching)},
    **{each.__name__: each for each in (tensor, training, planning)},
    "README": lambda: (yield {}),
    "memory": lambda: (yield {}),
    "monitoring": lambda: (yield with_engine(mlp())),
    "pipelines": lambda: (yield unwrapped(gpt())),
    "running": lambda: (yield {"train": lambda *_, lr: lr}),
}


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)])
def test_a_pages_snippets_run(pools, tmp_path, page):
    def body():
        names = {"shoal": shoal, "torch": torch, "json": json, "numpy": numpy}
        names["safetensors"], stand_ins = safetensors, STAND_INS[page]()
        with contextlib.chdir(tmp_path):
            for index, snippet in enumerate(snippets(page)):
                names |= stand_ins.send(names if index else None)
                exec(snippet, names)
            with pytest.raises(StopIteration):
                stand_ins.send(names)

    pools(1 if page in STARTS_RANKS else 2).run(body)


def test_links_lead_somewhere():
    for path in (*PAGES.values(), ROOT / "CHANGELOG.md"):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            text = (path.parent / name if name else path).read_text()
            headings = re.findall("^#+ (.*)", text.lower(), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings}
            assert not anchor or anchor in anchors, (path.name, name, anchor)
