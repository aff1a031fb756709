"""The table of commands. Each is imported only when it is run, so that a daemon starts sooner."""

import pkgutil
from collections.abc import Callable

COMMANDS = {
    "leader": "kvferry_leader.server:run_leader",
    "worker": "kvferry_worker.server:run_worker",
    "up": "kvferry_cli.up:run",
    "status": "kvferry_cli.status:run",
    "transfer": "kvferry_cli.transfer:run",
    "cache explain": "kvferry_cli.explain:run",
    "cache reset": "kvferry_cli.removal:run_reset",
    "cache erase": "kvferry_cli.removal:run_erase",
    "group drain": "kvferry_cli.drain:run",
    "group forget": "kvferry_cli.forget:run",
    "layout": "kvferry_cli.layout:run",
    "replay": "kvferry_cli.replay:run",
    "demo": "kvferry_cli.demo:run",
    "load": "kvferry_cli.load:run",
    "bench": "kvferry_cli.bench:run",
}
# A command of two words is a subcommand. This has the help text of each first word.
PARENT_COMMANDS = {
    "cache": "Explain a miss, or remove cached blocks.",
    "group": "Act on one group of workers.",
}


def find_command(name: str) -> Callable[..., None]:
    """Import and return the function that runs a command."""
    run: Callable[..., None] = pkgutil.resolve_name(COMMANDS[name])
    return run
