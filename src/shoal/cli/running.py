"""`shoal run`, with its own options and DeepSpeed's."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from shoal.cli.reporting import reporting
from shoal.errors import ConfigError


def _theirs(*names: str, **options: Any) -> Any:
    return typer.Option(*names, rich_help_panel="As in DeepSpeed", **options)


def run(
    script: Annotated[str, typer.Argument(help="The Python file that every rank runs.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on unchanged.")] = None,
    ranks: Annotated[
        int | None,
        typer.Option("-n", "--ranks", min=1, help="Processes to start.", show_default="GPUs, or 1"),
    ] = None,
    nnodes: Annotated[str | None, typer.Option(help="Hosts, or MIN:MAX. Run this on each.")] = None,
    rendezvous: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The first host, and a free port on it.")
    ] = None,
    max_restarts: Annotated[int, typer.Option(min=0, help="Times to start again on failure.")] = 0,
    module: Annotated[bool, _theirs("-m", "--module", help="The script is a module.")] = False,
    hostfile: Annotated[
        Path | None, _theirs("-H", "--hostfile", help="Start on its hosts, over ssh.")
    ] = None,
    include: Annotated[str | None, _theirs("-i", "--include", help="Such as a:0,1@b.")] = None,
    exclude: Annotated[str | None, _theirs("-e", "--exclude", help="Likewise.")] = None,
    gpus: Annotated[int | None, _theirs("--num_gpus", min=-1, help="Like -n.")] = None,
    nodes: Annotated[int | None, _theirs("--num_nodes", min=-1, help="Hosts to use.")] = None,
    address: Annotated[str | None, _theirs("--master_addr", help="Of the first host.")] = None,
    port: Annotated[
        int | None, _theirs("--master_port", min=1, max=65535, help="A free port on it.")
    ] = None,
    local_rank: Annotated[
        bool | None,
        _theirs("--local_rank/--no_local_rank", help="Whether the script gets --local_rank=N."),
    ] = None,
) -> None:
    """Run a training script on several ranks, of one host or many."""
    from shoal.comm.world import count_devices
    from shoal.launcher import Hosts, Script, run_script
    from shoal.launcher.hostfile import MOST_RANKS, choose, read_hostfile
    from shoal.launcher.ssh import run_on_hosts

    if local_rank is None and (gpus or nodes or address or port):
        local_rank = True  # only a command that was written for DeepSpeed has these
    program = Script(script, arguments or [], module, local_rank)
    gpus, nodes = (None if each == -1 else each for each in (gpus, nodes))
    with reporting():
        if (ranks and gpus) or ((nnodes or rendezvous) and (hostfile or nodes or address or port)):
            raise ConfigError("Give Shoal's options for ranks and hosts or DeepSpeed's, not both.")
        if 0 in (gpus, nodes):
            raise ConfigError("--num_gpus and --num_nodes take a number from 1, or -1 for all.")
        ranks = ranks or gpus
        if hostfile or include or exclude:
            here = {"localhost": list(range(_local_slots(count_devices(), include, MOST_RANKS)))}
            slots = read_hostfile(hostfile) if hostfile else here
            chosen = choose(slots, include, exclude, nodes, ranks)
            return run_on_hosts(program, chosen, address, port, max_restarts)
        if (nodes or 1) > 1 and not address:
            raise ConfigError("--num_nodes needs --hostfile, or --master_addr on each host.")
        hosts = Hosts.parse(
            nnodes or str(nodes or 1), rendezvous or f"{address or ''}:{port or 29500}"
        )
        hosts = replace(hosts, port=port or 0) if hosts.most == 1 else hosts
        run_script(program, ranks, hosts, max_restarts)


def _local_slots(devices: int, include: str | None, most: int) -> int:
    """Slots that are named count from the host's first device, whichever are visible now."""
    return most if include and ":" in include else devices or 1
