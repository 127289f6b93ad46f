"""Services of kind `mcp`: each JSON-RPC message is judged, in both directions."""
