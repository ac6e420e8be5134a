import csv
import gzip
import json
import re
import runpy
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, ranks, example, *arguments):
    command = [sys.executable, "-m", "shoal", "run", "-n", str(ranks), EXAMPLES / example]
    return subprocess.check_output([*command, *map(str, arguments)], cwd=folder, text=True)


def idx(values):
    header = struct.pack(f">{1 + values.dim()}I", 0x800 + values.dim(), *values.shape)
    return header + values.numpy().tobytes()


@pytest.fixture(scope="module")
def mnist():
    return runpy.run_path(EXAMPLES / "mnist.py")


def test_mnist_learns_and_reports_the_saved_models_exact_accuracy(tmp_path, shared_data, mnist):
    source = shared_data / "data" / "mnist-test"
    for name, dimensions in (("images", 3), ("labels", 1)):
        values = mnist["read_idx"](source, f"t10k-{name}", dimensions)
        (tmp_path / f"train-{name}.idx{dimensions}-ubyte").write_bytes(idx(values[:3000]))
        packed = gzip.compress(idx(values[-501:]))
        (tmp_path / f"t10k-{name}-idx{dimensions}-ubyte.gz").write_bytes(packed)
    shown = run(tmp_path, 2, "mnist.py", "--data", tmp_path, "--epochs", 1, "--save-model")
    model = mnist["Net"]().eval()
    model.load_state_dict(torch.load(tmp_path / "mnist_cnn.pt"))
    images, labels = mnist["read_split"](tmp_path, "t10k").tensors
    correct = int((model(images).argmax(1) == labels).sum())
    assert correct > 350 and f"accuracy {correct}/501" in shown
    again = run(tmp_path, 1, "mnist.py", "--data", tmp_path, "--epochs", 2, "--offload")
    assert re.match(rf"Resumed .* step 47: .*accuracy {correct}/501.*\nEpoch 2: .*\n$", again)


@pytest.mark.parametrize(
    ("suffix", "content"), [("", b""), ("", idx(torch.ones(9).byte())[:-1]), (".gz", b"<html>")]
)
def test_a_damaged_idx_file_is_named(tmp_path, mnist, suffix, content):
    (tmp_path / f"train-labels-idx1-ubyte{suffix}").write_bytes(content)
    with pytest.raises(SystemExit, match="train-labels-idx1-ubyte"):
        mnist["read_idx"](tmp_path, "train-labels", 1)


def test_mnist_downloads_when_given_no_folder(tmp_path, mnist, monkeypatch):
    labels = torch.arange(9).byte()
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(labels)))
    monkeypatch.setitem(mnist["download"].__globals__, "MIRROR", tmp_path.as_uri())
    monkeypatch.chdir(tmp_path)
    assert torch.equal(mnist["read_idx"](None, "train-labels", 1), labels)


def test_fine_tuning_follows_one_ranks_curve_and_lora_saves_an_adapter(tmp_path):
    import tokenizers
    import transformers

    from tests.test_transformers import build

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(29)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    build("llama").save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(str(n * n % 29) for n in range(2000)))
    options = [
        "--model=.",
        "--text=text",
        "--steps=6",
        "--eval-every=2",
        "--sequence-length=8",
        "--lr=0.01",
    ]

    def curve(ranks, *more):
        shown = run(tmp_path, ranks, "finetune_lm.py", *options, *more)
        return [float(loss) for loss in re.findall(r"held-out loss ([\d.]+)", shown)]

    alone, lora = curve(1), curve(2, "--lora", "--out", "adapter")
    assert len(alone) == 4 and alone[-1] < alone[0] - 0.3 and lora[-1] < lora[0] == alone[0]
    assert curve(2) == pytest.approx(alone, abs=2e-4)
    assert curve(2, "--steps=8")[0] == pytest.approx(alone[-1], abs=2e-4)  # it resumes
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


@pytest.fixture
def image_folders(tmp_path):
    """Three classes, by their colour. Validation lacks one."""
    for split, classes, count in ("train", 3, 16), ("val", 2, 5):
        for label, index in torch.cartesian_prod(
            torch.arange(classes), torch.arange(count)
        ).tolist():
            pixels = torch.randint(100, (12, 12, 3), dtype=torch.uint8)
            pixels[..., label] += 150
            (folder := tmp_path / split / f"class {label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.numpy()).save(folder / f"{index}.jpg")
    return tmp_path


def test_imagenet_resumes_in_mid_epoch_to_the_same_result(image_folders):
    options = ["--data=.", "--model=resnet20", "--size=8", "--epochs=4", "--batch-size=8", "--lr=1"]
    options += ["--sync-batch-norm", "--average=0.5", "--workers=0", "--cache=cache"]
    for more in (["--out=a", "--max-steps=9"], ["--out=a"], ["--out=b"]):
        run(image_folders, 2, "imagenet.py", *options, *more)
    resumed, unbroken = (
        [row | {"images_per_second": 0} for row in csv.DictReader(path.read_text().splitlines())]
        for path in sorted(image_folders.glob("?/results.csv"))
    )
    assert resumed == unbroken and len(resumed) == 4 and float(resumed[-1]["val_top1"]) == 1
    assert list(image_folders.glob("a/tensorboard/events*"))


def test_a_lottery_ticket_is_found_fine_tuned_and_written_as_plain_weights(image_folders, mnist):
    options = ["--data=.", "--size=8", "--density=0.2", "--batch-size=8", "--epochs=3", "--out=out"]
    run(image_folders, 2, "lottery_ticket.py", *options)
    results = json.loads((image_folders / "out" / "results.json").read_text())
    model = mnist["Net"](3, 3, 8)
    model.load_state_dict(load_file(image_folders / "out" / "model.safetensors"))
    kept = {
        name: (model.get_submodule(name).weight != 0).double().mean().item()
        for name in results["densities"]
    }
    assert (
        kept == pytest.approx(results["densities"])
        and (image_folders / "out" / "results.png").exists()
    )
    assert results["density"] == pytest.approx(0.2, abs=1e-4) and results["accuracy"] == 1
    assert 0 <= results["accuracy_before_finetune"] <= 1
