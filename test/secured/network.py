"""A TCP relay on loopback that counts its connections, and can lose them as a NAT does."""

import contextlib
import select
import socket

from harness.relay import CuttingRelay


class WatchedRelay(CuttingRelay):
    def __init__(self, address):
        self.open, self.lost, self.accepted = set(), set(), 0
        super().__init__(address, None)
        self.address = self.address.replace("127.0.0.1", "localhost")

    def lose_connections(self):
        """From now on they carry nothing, and neither end is told."""
        self.lost |= self.open

    def finish_request(self, client, _address):
        self.accepted += 1
        self.open.add(client)
        with socket.create_connection(self.upstream) as server, contextlib.suppress(OSError):
            other = {client: server, server: client}
            while data := (end := select.select([*other], [], [])[0][0]).recv(1 << 20):
                if client not in self.lost:
                    other[end].sendall(data)
        self.open.remove(client)
