"""Programs that the Makefile and the tests run. None is a test itself."""
