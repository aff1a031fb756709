"""The `kvferry` command's entry point, which turns errors into one line and an exit status."""

import os
import sys

# These variables must be set before gRPC and numpy are imported.
# gRPC's own log lines are turned off, because they would break a stream of JSON log lines.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# No command does linear algebra, and numpy would start a spinning thread for each core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# gRPC's event engine hands each message through one more thread, which costs a small transfer a
# tenth of its time. A version without this switch ignores it.
if sys.argv[1:2] == ["worker"]:
    os.environ.setdefault("GRPC_EXPERIMENTS", "-event_engine_client")

import typer

from kvferry import __version__
from kvferry.daemon.logs import printable, queue_stderr
from kvferry.daemon.settings import StartupError
from kvferry.errors import KvferryError
from kvferry_bench.errors import CheckFailed
from kvferry_cli.commands import COMMANDS, PARENT_COMMANDS, find_command
from kvferry_cli.options import add_command
from kvferry_engine.local_cluster import BAD_SETTING, DaemonExited


def _root_command(
    version: bool = typer.Option(False, "--version", metavar="", help="Show the version."),
) -> None:
    """Moves the KV-cache blocks of LLM engines. Each flag is also a KVFERRY_* variable (--host-size
    is KVFERRY_HOST_SIZE) and a key of the TOML file given as --config."""
    if version:
        print(f"kvferry {__version__}")
        raise typer.Exit


def main() -> None:
    """Run a command. The exit status is 2 for a bad setting and 1 for any other failure."""
    arguments = sys.argv[1:] or ["--help"]
    if arguments[0] in ("leader", "worker", "up"):
        queue_stderr()  # Even an error about a daemon's settings must not block on a full pipe.
    app = typer.Typer(
        callback=_root_command,
        invoke_without_command=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    _add_commands(app, arguments[0])
    try:
        sys.exit(
            app(
                arguments,
                prog_name="kvferry",
                standalone_mode=False,
                help_option_names=["-h", "--help"],
            )
        )
    except DaemonExited as error:
        if error.status == BAD_SETTING:  # The daemon has already printed the reason.
            sys.exit(BAD_SETTING)
        _fail(str(error), 1)
    except CheckFailed as error:
        _fail(str(error), 1)
    except StartupError as error:
        _fail(str(error), BAD_SETTING)
    except KvferryError as error:
        _fail(f"{error.reason}: {error}", 1)
    except Exception as error:
        # Typer's usage errors are recognized by a method, as their base class varies by version.
        if not hasattr(error, "format_message"):
            raise
        _fail(error.format_message(), BAD_SETTING)


def _add_commands(app: typer.Typer, first_word: str) -> None:
    """Add only the commands that start with this word. If none does, the help needs them all."""
    named = [name for name in COMMANDS if name.split()[0] == first_word]
    apps = {"": app}
    for name in named or COMMANDS:
        parent = name.rpartition(" ")[0]
        if parent not in apps:
            apps[parent] = typer.Typer(help=PARENT_COMMANDS[parent])
            app.add_typer(apps[parent], name=parent)
        add_command(apps[parent], name, find_command(name))


def _fail(message: str, status: int) -> None:
    print(f"kvferry: {printable(message)}", file=sys.stderr)
    sys.exit(status)
