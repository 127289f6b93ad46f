"""The egress proxy: which destinations a grant reaches, over HTTP, CONNECT and SOCKS5."""
