"""Sockets to listen on, and their URLs."""

import ipaddress
import socket
import sys

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")  # which tell torch's ranks where to listen
BACKLOG = 4096  # connections that may wait to be accepted


def is_loopback(host: str) -> bool:
    """Whether only programs of this machine can reach the host."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listening_socket(host: str, port: int) -> socket.socket:
    """A socket that is bound and queues its connections until a server accepts them."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    bound = socket.create_server((host, port), family=family, backlog=BACKLOG)
    # Connections inherit the option. Without it, a reply's body would wait 40 ms behind its headers.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return bound


def free_port(host: str) -> int:
    """A port for another program to listen on."""
    with socket.create_server((host, 0)) as listener:
        return listener.getsockname()[1]


def url_of(bound: socket.socket) -> str:
    """The URL at which a client on this machine reaches the socket."""
    host, port = bound.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "localhost"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
