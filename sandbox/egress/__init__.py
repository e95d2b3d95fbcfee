"""The one way out of a sandbox's empty network.

Its listening sockets, the *doors*, lie inside that network, and are held by fumehood outside it.
The proxy behind them is started, and imported, only when a connection comes.
"""
