"""An MCP server as a source of tools, through the official client. Each rank has one connection for its run."""

import asyncio
import base64
import io
import shlex
import sys
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from PIL import Image

from covey.background import on_loop
from covey.config.turns import McpConfig
from covey.episodes.tools import Tool
from covey.errors import UserError, suggest
from covey.masking import mask, mask_for_model


class ServerError(Exception):
    """The server says that the call failed."""


def connect(config: McpConfig, timeout: float, owner: object) -> list[Tool]:
    """The server's tools. The connection, and any process, ends when `owner` is gone."""
    ready: Future[tuple[Any, list[Any]]] = Future()
    ended: Future[None] = Future()
    on_loop(_hold(config, ready, ended))
    weakref.finalize(owner, ended.cancel)
    where = mask(config.url or str(config.command))
    try:
        client, listed = ready.result(timeout)
    except Exception as error:
        ended.cancel()
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        reason = mask(str(cause)) or f"no reply within {timeout:g} seconds"
        raise UserError(
            f"turns.tools: the MCP server {where} gave no tools ({reason}). Check that it runs, or raise turns.timeout."
        ) from None
    names = [tool.name for tool in listed]
    if missing := [name for name in config.only if name not in names]:
        raise UserError(f"turns.tools: the MCP server {where} has no tool '{missing[0]}'. {suggest(missing[0], names)}")
    return [_as_tool(client, tool) for tool in listed if tool.name in (config.only or names)]


async def _hold(config: McpConfig, ready: Future[Any], ended: Future[None]) -> None:
    """The client must be entered and left by one task, which `ended` cancels."""
    task = asyncio.current_task()
    assert task
    ended.add_done_callback(lambda _: task.get_loop().call_soon_threadsafe(task.cancel))
    try:
        async with AsyncExitStack() as stack:
            client = await _enter(config, stack)
            pages = [await client.list_tools()]
            while cursor := pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=cursor))
            ready.set_result((client, [tool for page in pages for tool in page.tools]))
            await asyncio.Event().wait()
    except Exception as error:
        if not ready.done():
            ready.set_exception(error)


async def _enter(config: McpConfig, stack: AsyncExitStack) -> Any:
    import httpx2
    from mcp import Client, StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    transport: Any
    if config.url:
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=config.headers, timeout=None))
        transport = streamable_http_client(config.url, http_client=http, keep_open_on_network_error=True)
    else:
        command, *arguments = shlex.split(config.command) if isinstance(config.command, str) else config.command or []
        # A notebook's `sys.stderr` is no file, so a child could not write to it.
        errors: Any = sys.__stderr__
        transport = stdio_client(StdioServerParameters(command=command, args=arguments, env=config.env), errors)
    return await stack.enter_async_context(Client(transport))


def _as_tool(client: Any, tool: Any) -> Tool:
    parameters = {"properties": {}, **tool.input_schema}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return Tool({"type": "function", "function": mask_for_model(function)}, partial(_call, client, tool.name))


async def _call(client: Any, name: str, /, **arguments: Any) -> Any:
    result = await client.call_tool(name, arguments)
    parts = [_part(block) for block in result.content]
    if result.is_error:
        raise ServerError("\n".join(part.get("text", "") for part in parts))
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts) if parts else result.structured_content or ""
    return parts


def _part(block: Any) -> Mapping[str, Any]:
    if block.type == "image":
        return {"type": "image", "image": Image.open(io.BytesIO(base64.b64decode(block.data)))}
    text = getattr(getattr(block, "resource", block), "text", None)
    return {
        "type": "text",
        "text": f"[{block.type} {getattr(block, 'uri', '')}".strip() + "]" if text is None else text,
    }
