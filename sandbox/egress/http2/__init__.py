"""HTTP/2, as a translation at both ends of the proxy.

Nothing here judges or redacts. A client's stream is rewritten as one HTTP/1.1 request, which takes
the path of any other; and what that path sends to a server is rewritten as a stream again.
"""
