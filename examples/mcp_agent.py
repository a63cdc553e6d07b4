"""Fetches a URL. If that is denied, learns why over MCP, asks for a pass and tries again.

sudo pass-agent run -- python3 examples/mcp_agent.py https://example.com/
"""

import asyncio
import sys
import urllib.parse
import urllib.request
from typing import Any

from mcp import Client, StdioServerParameters


def fetch(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url) as reply:
            print("fetched:", reply.readline().decode(errors="replace").strip())
    except OSError as error:
        print("failed:", error)
        return False
    return True


async def call(client: Client, tool: str, **arguments: object) -> Any:
    result = await client.call_tool(tool, arguments)
    if result.is_error:
        raise RuntimeError(result.content)
    return result.structured_content


async def recover(url: str) -> bool:
    server = StdioServerParameters(command="pass-agent", args=["mcp"])
    async with Client(server) as client:
        print("tools:", *(tool.name for tool in (await client.list_tools()).tools))
        host = urllib.parse.urlsplit(url).hostname
        denials = (await call(client, "explain_denials", target=host))["denials"]
        if not denials or denials[0]["grant"] is None:
            return False
        denial = denials[0]
        print("why:", denial["reason"], denial["why"])
        print("next:", denial["next"], flush=True)

        grant = denial["grant"]
        answer = await call(client, "ask_for_pass", grant=grant, wait_seconds=300)
        print("asked:", answer["lane"], answer["review_status"])
        for held in (await call(client, "list_passes"))["passes"]:
            print("holding:", held["grant"], held["uses_left"])
        return bool(answer["lane"] == "fast")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: mcp_agent.py URL")
    url = sys.argv[1]
    sys.exit(0 if fetch(url) or asyncio.run(recover(url)) and fetch(url) else 1)
