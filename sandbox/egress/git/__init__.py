"""Git's protocols, over HTTP and SSH: telling what a request does, so that it can be judged."""
