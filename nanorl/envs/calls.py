"""Calling the user's rewards and environments, many at once. Results keep the order of the calls."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext, suppress
from functools import cache, partial
from threading import Event, Thread, current_thread
from typing import Any, NamedTuple

from torch.utils._pytree import tree_map

from nanorl.errors import UserError
from nanorl.io.terminal import users_code, waiting_for

ASYNC_WORKERS = 32


class CallInfo(NamedTuple):
    """Describes a call in an error's message. The text is built only then, since a row may be large."""

    row: dict
    reply: str | None = None

    def __str__(self) -> str:
        reply = "" if self.reply is None else f" and the reply {self.reply!r}"
        return f"on the row {json.dumps(self.row, ensure_ascii=False)[:2000]}{reply}"


class Call(NamedTuple):
    about: CallInfo | str
    function: Callable  # plain or async
    args: tuple = ()


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the process, since an async client stays tied to its first. A notebook needs it in a thread."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a task's exit() ends the loop, as well as the task
                loop.run_forever()

    Thread(target=run, daemon=True).start()
    return loop


@contextmanager
def outside_any_loop() -> Iterator[None]:
    """A notebook's thread is inside an event loop, in which a plain function could not call `asyncio.run`."""
    running = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(running)


def is_async(function: Callable) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def result_of(call: Call, keep: Callable) -> Any:
    """`keep` of the call's result, taken as soon as that comes."""

    async def awaited(result: Awaitable) -> Any:
        with users_code(call.about):
            return keep(await result)

    with users_code(call.about):
        result = keep(call.function(*call.args))
    if inspect.isawaitable(result):
        return asyncio.run_coroutine_threadsafe(awaited(result), event_loop()).result()
    return result


def try_all(calls: list[Call], workers: int | None, give_up: bool = True, keep: Callable = lambda x: x) -> list:
    """Each call's result or its error. With `give_up`, calls that have not begun by the first error give None."""
    workers = workers or (ASYNC_WORKERS if any(is_async(call.function) for call in calls) else 1)
    failed, finished = Event(), set[int]()

    def attempt(call: Call) -> Any:
        try:
            return None if give_up and failed.is_set() else result_of(call, keep)
        except UserError as error:
            failed.set()
            return error
        finally:
            finished.add(id(call))

    def in_this_folder() -> AbstractContextManager:
        """Undoes any os.chdir in the user's code. A daemon may outlive the run, and must not undo the program's own."""
        return nullcontext() if current_thread().daemon else chdir(".")

    def attempt_here(call: Call) -> Any:
        with in_this_folder():
            return attempt(call)

    def oldest() -> str:
        call = next((call for call in calls if id(call) not in finished), calls[-1])
        name = getattr(call.function, "__qualname__", type(call.function).__name__)
        return f"your reward or environment, {name}, {call.about!s:.200}"

    with waiting_for(oldest), outside_any_loop(), in_this_folder():
        if workers == 1:
            return [attempt_here(call) for call in calls]
        event_loop()  # made now, or several threads might each make one
        pool = ThreadPoolExecutor(workers)
        try:
            return list(pool.map(attempt, calls))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C, no call begins and none is waited for


def without_errors(results: list) -> list:
    """`results`, unless one is an error, which is then raised."""
    for result in results:
        if isinstance(result, UserError):
            raise result
    return results


def call_all(calls: list[Call], workers: int | None) -> list:
    """Each result's dicts and lists are copied, since the user's code may fill the same ones again at its next call."""
    return without_errors(try_all(calls, workers, keep=partial(tree_map, lambda leaf: leaf)))
