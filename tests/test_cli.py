import re
import subprocess
import sys


def shoal_command(*arguments, python=()):
    command = [sys.executable, *python, "-m", "shoal", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_help_does_not_import_torch():
    result = shoal_command("--help", python=("-X", "importtime"))
    assert "demo" in result.stdout and " torch" not in result.stderr


def test_a_missing_script_is_named():
    result = shoal_command("run", "nowhere.py")
    assert (
        result.returncode == 2 and result.stderr == "shoal: There is no script at 'nowhere.py'.\n"
    )


def test_the_demo_learns_and_shards():
    shown = " ".join(shoal_command("demo", "--steps", "40").stdout.split())
    assert float(re.search(r"40/40 loss ([\d.]+) [\d,]+ tokens/s", shown)[1]) < 3.5  # from 5.5
    mine, unsharded = map(
        float, re.search(r"([\d.]+) MiB per rank, against ([\d.]+)", shown).groups()
    )
    assert mine < 0.6 * unsharded or "over 1 " in shown
    assert len(shown.split("Sample:")[1]) > 100
