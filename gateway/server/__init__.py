"""The ASGI app: routes, access, TLS, the page, and bounds on connections."""
