"""The server, and its three sources of answers: a script, a recording and an upstream."""
