"""Results for people: the terminal, web pages, and a recording turned into a script."""
