"""Files that go into the agent's own Python, through PYTHONPATH.

looplab need not be installed there, so they use the standard library alone, as of Python 3.9.
"""
