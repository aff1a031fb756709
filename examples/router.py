"""A cache-aware router: it sends each request to the engine whose group has most of its prompt.

    python examples/router.py --leader 127.0.0.1:7420 a=http://127.0.0.1:8001 b=http://127.0.0.1:8002

Each argument names a group and the vLLM server that uses it. The router serves /v1/completions and
/v1/chat/completions. It needs aiohttp and kvferry, but not vLLM.
"""

import argparse
import asyncio
import contextlib
from collections import Counter

from aiohttp import ClientConnectorError, ClientError, ClientSession, ClientTimeout, web

from kvferry import AsyncClient, KvferryError
from kvferry_vllm import build_prompt


class Router:
    """Chooses an engine for each request, and counts the requests that each is serving."""

    def __init__(self, kvferry, session, engines):
        self.kvferry, self.session, self.engines = kvferry, session, engines
        self.in_flight = Counter()

    async def handle(self, request):
        try:
            body = await request.json()
        except ValueError:
            raise web.HTTPBadRequest(text="the body is not JSON") from None
        hits = await self.find_hits(body)
        for group in sorted(self.engines, key=lambda g: (-hits.get(g, 0), self.in_flight[g])):
            with contextlib.suppress(ClientConnectorError):  # An engine that is down is skipped.
                return await self.forward(request, body, group)
        raise web.HTTPBadGateway(text="no engine is running")

    async def forward(self, request, body, group):
        self.in_flight[group] += 1
        try:
            async with self.session.post(self.engines[group] + request.path, json=body) as answer:
                headers = {"Content-Type": answer.content_type, "X-Group": group}
                response = web.StreamResponse(status=answer.status, headers=headers)
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
                return response
        finally:
            self.in_flight[group] -= 1

    async def find_hits(self, body):
        """Return how many of the request's tokens each group has cached, as far as is known."""
        tokens, hits = await self.tokenize(body), {}
        try:
            groups = (await self.kvferry.state(timeout=1)).groups
            # During an upgrade the engines have several identities, each with keys of its own.
            groups_by_identity = {}
            for name in self.engines.keys() & groups.keys():
                for pool in groups[name].pools.values():
                    if pool.identity:
                        groups_by_identity.setdefault(pool.identity, []).append(groups[name])
            for identity, alike in groups_by_identity.items():
                block_tokens, salt = alike[0].format.block_tokens, body.get("cache_salt")
                prompt = build_prompt(tokens, identity, block_tokens, cache_salt=salt)
                found = await self.kvferry.locate(prompt, group=alike[0].name, timeout=1)
                hits |= {group.name: found.get(group.name, 0) for group in alike}
        except KvferryError as error:
            print("routing by load alone:", error)
        return hits

    async def tokenize(self, body):
        """Return the prompt's token ids, as an engine computes them."""
        if isinstance(body.get("prompt"), list):
            return body["prompt"]
        text = {key: body[key] for key in ("prompt", "messages", "tools") if key in body}
        for engine in self.engines.values():
            with contextlib.suppress(ClientError):
                async with self.session.post(f"{engine}/tokenize", json=text) as answer:
                    return (await answer.json()).get("tokens", [])
        return []


async def serve(leader, engines, port):
    async with (
        AsyncClient(leader) as kvferry,
        ClientSession(timeout=ClientTimeout(connect=5)) as session,
    ):
        router = Router(kvferry, session, engines)
        application = web.Application(client_max_size=64 << 20)
        application.router.add_post("/v1/completions", router.handle)
        application.router.add_post("/v1/chat/completions", router.handle)
        runner = web.AppRunner(application)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        print(f"Running on http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engines", nargs="+", metavar="GROUP=URL")
    parser.add_argument("--leader", default="127.0.0.1:7420")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    urls = dict(engine.split("=", 1) for engine in arguments.engines)
    asyncio.run(serve(arguments.leader, urls, arguments.port))
