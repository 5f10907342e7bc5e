"""Starts local workers, and ends them all when one fails."""

import logging
import logging.handlers
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from rich.console import Console

from torchfast.common import _ranks, _text

_GRACE_SECONDS = 8
_REPORTED = 70  # the exit status of a worker that has sent its error, or was asked to end
_FINISHED = "finished"  # a worker that has sent this counts as successful, however it exits
_GUARD = '; if it did not start, see that fit is called under `if __name__ == "__main__":`'


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module) and "parametrizations" in value._modules:
            return object.__new__, (type(value),), vars(value)  # torch refuses to pickle these
        return super().reducer_override(value)


def launch(work: Callable[[Any], Any], shared: Any, workers: int, backend: str) -> Any:
    """Runs `work(shared)` in a process group, and returns what it gives on rank 0.

    `work` is sent through a file, and may hold lambdas. `shared` holds tensors in shared memory.
    """
    context = torch.multiprocessing.get_context("spawn")
    level = logging.getLogger("torchfast.train").getEffectiveLevel()
    processes, pipes = [], []
    with tempfile.TemporaryDirectory(prefix="torchfast-") as folder:
        try:
            module: Any = SimpleNamespace(Pickler=_Pickler, __name__="cloudpickle")
            torch.save(work, Path(folder, "work"), module)
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            raise TypeError(f"the job cannot be sent to the workers: {error}") from error
        try:
            for rank in range(workers):
                ours, theirs = context.Pipe(duplex=False)
                arguments = rank, workers, backend, Path(folder), shared, theirs, level
                processes.append(context.Process(target=_work, args=arguments))
                processes[-1].start()
                pipes.append(ours)
                theirs.close()
            _supervise(processes, pipes)
        finally:
            _end(processes)
            Console(stderr=True).show_cursor()  # a killed progress bar leaves it hidden
        return torch.load(Path(folder, "result"), weights_only=False)


def _supervise(processes: list[Any], pipes: list[Any]) -> None:
    """Passes on the workers' log records, and raises the first failure."""
    listening: list[Any] = list(pipes)
    errors: list[Any] = []
    finished: set[int] = set()
    pipe: Any
    while True:
        codes = [process.exitcode for process in processes]
        for pipe in multiprocessing.connection.wait(listening, 0.1):
            try:
                while pipe.poll():
                    message = pipe.recv()
                    if isinstance(message, logging.LogRecord):
                        logging.getLogger(message.name).handle(message)
                    elif message == _FINISHED:
                        finished.add(pipes.index(pipe))
                    else:
                        errors.append((*message, pipes.index(pipe)))
            except (EOFError, OSError):
                listening.remove(pipe)
        if errors or any(code for rank, code in enumerate(codes) if rank not in finished):
            break
        if None not in codes:
            return
    time.sleep(0.2)  # the other workers may report a killed one before its exit code is set
    for rank, code in enumerate(process.exitcode for process in processes):
        if code and code != _REPORTED and rank not in finished:
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise RuntimeError(f"worker {rank} {how}" + _GUARD * (code == 1))
    _, data, brief, trace, rank = min(errors)
    error = RuntimeError(f"worker {rank} failed with {brief}")
    with suppress(Exception):  # not every error survives pickling
        error = pickle.loads(data)
    raise error from RuntimeError(f"on worker {rank}:\n{trace}")


def _end(processes: list[Any]) -> None:
    started, deadline = [p for p in processes if p.pid], time.monotonic() + _GRACE_SECONDS
    try:
        for process in started:
            process.terminate()
        for process in started:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in started:
            process.kill()
            with suppress(OSError, AttributeError):  # and the DataLoader workers of each
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def _work(
    rank: int, workers: int, backend: str, folder: Path, shared: Any, pipe: Any, level: int
) -> None:
    with suppress(AttributeError):
        os.setsid()  # Ctrl-C then reaches only the parent, which ends the workers in order
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(_REPORTED))  # so that files are closed
    threading.Thread(target=_die_with_parent, daemon=True).start()
    logger = logging.getLogger("torchfast")
    logger.addHandler(logging.handlers.QueueHandler(SimpleNamespace(put_nowait=pipe.send)))
    logger.setLevel(level)
    logger.propagate = False
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(workers), LOCAL_WORLD_SIZE=str(workers)
    )
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        work = torch.load(folder / "work", "cpu", weights_only=False, mmap=True)
        dist.init_process_group(
            backend,
            store=dist.FileStore(str(folder / "store"), workers),
            rank=rank,
            world_size=workers,
        )
        if rank == 0:  # all ranks have loaded it, and a killed parent could not delete it
            with suppress(OSError):
                (folder / "work").unlink()
        multiprocessing.set_start_method(None, force=True)  # restore the default, for DataLoaders
        # Freeing a large block raises glibc's mmap threshold, so that medium tensors reuse memory.
        torch.empty(30 << 20, dtype=torch.uint8)
        result = work(shared)
        if rank == 0:
            torch.save(result, folder / "result")
        pipe.send(_FINISHED)
        _ranks.leave()
    except Exception as error:
        when, data = time.monotonic(), b""
        with suppress(Exception):
            data = pickle.dumps(error)
        pipe.send((when, data, _text.brief(error), traceback.format_exc()))
        os._exit(_REPORTED)  # a process group can hang while it is destroyed


def _die_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(_REPORTED)
