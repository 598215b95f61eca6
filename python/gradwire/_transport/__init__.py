"""How frames move: sockets, process groups, and the connection over either."""
