"""Ports for processes that start, die and start again, which no other process is given meanwhile."""

import socket

_held = []


def reserved_port(wanted=0):
    """Connections to it are refused until a server that sets SO_REUSEADDR listens there."""
    _held.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", wanted))
    return holder.getsockname()[1]


def port_flags():
    return [f"--port={reserved_port()}", f"--grpc-port={reserved_port()}"]
