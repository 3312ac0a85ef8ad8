"""An MCP server written without the SDK: an older protocol, paged lists and awkward schemas."""

import json
import sys

TREE = {
    "type": "object",
    "properties": {"twigs": {"type": "array", "items": {"$ref": "#/$defs/T"}}},
}
SCHEMAS = {
    "import": {
        "properties": {
            "max-results": {"type": "integer"},
            "from": {"type": ["string", "null"]},
            "max_results": {"enum": [1, 2], "default": 1},
            "$top": True,
        },
        "required": ["from"],
    },
    "files.read": {"additionalProperties": True},
    "files_read": {"required": ["path"]},
    "2fa code": {"properties": {"tree": {"$ref": "#/$defs/T"}}, "$defs": {"T": TREE}},
    "prompt_lines": {"properties": {"self": {"$ref": "#/nowhere"}}},
}
TOOLS = [{"name": n, "inputSchema": {"type": "object", **s}} for n, s in SCHEMAS.items()]


def answer(method, params):
    if method == "initialize":
        about = {"name": "odd", "version": "1"}
        return {"protocolVersion": "2025-03-26", "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        rest = params.get("cursor")
        return {"tools": TOOLS[2:]} if rest else {"tools": TOOLS[:2], "nextCursor": "rest"}
    if method == "tools/call":
        text = json.dumps([params["name"], params.get("arguments")])
        return {"content": [{"type": "text", "text": text}]}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = answer(request["method"], request.get("params") or {})
            body = {"result": result} if result else {"error": {"code": -32601, "message": "What?"}}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
