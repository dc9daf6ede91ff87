"""Work on a Dask cluster."""

import concurrent.futures
import contextlib
import importlib.util
from collections.abc import Iterator

from lab.errors import LabError


@contextlib.contextmanager
def executor(scheduler: str) -> Iterator[concurrent.futures.Executor]:
    if importlib.util.find_spec("distributed") is None:
        raise LabError("--scheduler needs Dask: install looplab with its `dask` extra")
    from distributed import Client

    try:
        client = Client(scheduler, timeout=10)
    except (OSError, ValueError) as error:
        raise LabError(f"no Dask scheduler at {scheduler}: {error}") from None
    with client:
        yield client.get_executor(pure=False)
