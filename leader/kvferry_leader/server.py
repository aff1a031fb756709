"""Starts the leader's process, which serves at once or else whenever it is elected."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from kvferry.daemon.lifecycle import announce, first_of, run_daemon
from kvferry.daemon.monitoring import Page, serve_pages, standard_pages
from kvferry.daemon.settings import StartupError
from kvferry_leader.monitoring.metrics import TermMetrics
from kvferry_leader.rpc.access import Authenticator
from kvferry_leader.serving import prepare_kv_events, serve_term
from kvferry_leader.settings import LeaderCommandSettings
from kvferry_leader.term import Term

log = logging.getLogger("kvferry.leader")


def run_leader(settings: LeaderCommandSettings) -> None:
    """Run a leader: it takes requests, checks them and fans them out to the workers."""
    run_daemon(partial(_serve_when_elected if settings.election else _serve, settings), settings)


async def _serve(settings: LeaderCommandSettings, stopping: asyncio.Event) -> None:
    """Serve one term that never ends, as a leader that takes no part in an election."""
    authenticator, open_publisher = Authenticator(settings), prepare_kv_events(settings)
    pages: dict[str, Callable[[], Page]] = {}
    with serve_pages(settings.metrics, pages) as metrics_address:

        def on_listening(address: str) -> None:
            log.info("serving", extra={"address": address, "metrics": metrics_address})
            announce(address, metrics_address)

        await serve_term(
            settings, Term(), authenticator, open_publisher, pages, on_listening, stopping
        )


async def _serve_when_elected(settings: LeaderCommandSettings, stopping: asyncio.Event) -> None:
    """Serve each term that this process wins. Between them, stand by with --listen closed."""
    try:
        from kvferry_leader.election import join_election
    except ModuleNotFoundError as error:
        raise StartupError(
            f"--election needs the module {error.name}. Install kvferry with its `kubernetes`"
            " extra, as in: pip install '.[kubernetes]'"
        ) from None
    authenticator, open_publisher = Authenticator(settings), prepare_kv_events(settings)

    def standby_pages() -> dict[str, Callable[[], Page]]:
        # A standby counts as ready, or a rolling upgrade would wait for it for ever.
        return standard_pages([TermMetrics(None), authenticator], lambda: election.has_read_lease)

    def on_listening(term: Term, address: str) -> None:
        log.info("serving", extra={"address": address, "term": term.number})

    async def serve_terms() -> None:
        while not stopping.is_set():
            log.info("standing by", extra={"lease": settings.election_lease})
            await first_of(election.wait_until_elected(), stopping.wait())
            if not stopping.is_set():
                term = election.term
                on_listen = partial(on_listening, term)
                await serve_term(
                    settings, term, authenticator, open_publisher, pages, on_listen, stopping
                )
                pages.clear()
                pages.update(standby_pages())

    async with join_election(settings.election_lease, settings.election_timeout) as election:
        pages = standby_pages()
        with serve_pages(settings.metrics, pages) as metrics_address:
            announce(settings.listen, metrics_address)
            await first_of(election.run(), serve_terms())
