import re
import subprocess
import sys

import safetensors.torch
import torch

from shoal.demo.model import GPT


def shoal_command(*arguments, python=(), cwd=None):
    command = [sys.executable, *python, "-m", "shoal", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


def test_help_does_not_import_torch():
    result = shoal_command("--help", python=("-X", "importtime"))
    assert "demo" in result.stdout and " torch" not in result.stderr


def test_a_missing_script_is_named():
    result = shoal_command("run", "nowhere.py")
    assert (
        result.returncode == 2 and result.stderr == "shoal: There is no script at 'nowhere.py'.\n"
    )


def test_the_demo_learns_shards_and_resumes(tmp_path):
    shown = " ".join(shoal_command("demo", "--steps", "40", cwd=tmp_path).stdout.split())
    assert (
        float(re.search(r"step 40: loss ([\d.]+) \| [\d,]+ tokens/s", shown)[1]) < 3.5
    )  # from 5.5
    mine, unsharded = map(
        float, re.search(r"([\d.]+) MiB per rank, against ([\d.]+)", shown).groups()
    )
    assert mine < 0.6 * unsharded or "over 1 " in shown
    assert len(shown.split("Sample:")[1]) > 100
    again = shoal_command("demo", "--steps", "45", "-n", "1", cwd=tmp_path).stdout
    assert (
        "Resumed at step 40" in again
        and float(re.search(r"step 45: loss ([\d.]+)", again)[1]) < 3.5
    )

    shown = shoal_command("inspect", "shoal-demo", "--tensors", cwd=tmp_path).stdout
    assert re.search(
        r"Earlier: +000001-step-40\n(.*\n)+Step: +45\n(.*\n)+Checksums: +all match", shown
    )
    shoal_command("export", "shoal-demo", "gpt.safetensors", "--dtype=bfloat16", cwd=tmp_path)
    exported = safetensors.torch.load_file(tmp_path / "gpt.safetensors")
    GPT(256, 48, 128, 4, 4).load_state_dict(exported)
    assert exported["head.weight"].dtype == torch.bfloat16
