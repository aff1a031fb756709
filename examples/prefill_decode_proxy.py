"""A proxy that has one vLLM server prefill each prompt, and another decode it.

    python examples/prefill_decode_proxy.py http://127.0.0.1:8001 http://127.0.0.1:8002

It serves /v1/completions and /v1/chat/completions, and needs only aiohttp. If the prefill fails,
the decode engine computes the prompt itself.
"""

import argparse

from aiohttp import ClientError, ClientSession, ClientTimeout, web

TIMEOUT = ClientTimeout(connect=5)
PREFILL_ONLY = {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
ONLY_FOR_DECODE = {"max_completion_tokens", "min_tokens", "stream_options", "n"}


async def prefill(session, path, body):
    """Return the `kv_transfer_params` with which the decode engine can take the KV, or None."""
    body = {key: value for key, value in body.items() if key not in ONLY_FOR_DECODE}
    try:
        async with session.post(arguments.prefill + path, json=body | PREFILL_ONLY) as answer:
            return (await answer.json()).get("kv_transfer_params")
    except ClientError as error:
        print("decoding without a prefill:", error)
        return None


async def handle(request):
    body = await request.json()
    async with ClientSession(timeout=TIMEOUT) as session:
        body["kv_transfer_params"] = await prefill(session, request.path, body)
        async with session.post(arguments.decode + request.path, json=body) as answer:
            headers = {"Content-Type": answer.content_type}
            response = web.StreamResponse(status=answer.status, headers=headers)
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
            return response


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prefill", help="the prefill server's URL")
    parser.add_argument("decode", help="the decode server's URL")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    application = web.Application(client_max_size=64 << 20)
    application.router.add_post("/v1/completions", handle)
    application.router.add_post("/v1/chat/completions", handle)
    web.run_app(application, host="127.0.0.1", port=arguments.port)
