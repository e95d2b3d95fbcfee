"""The egress proxy: the only way out of a sandbox's empty network.

Its listening sockets lie inside that network, and are held by fumehood outside it. The proxy is
imported and started only when a connection comes.
"""
