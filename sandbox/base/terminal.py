"""What a command that stands in for another has to know of its own process. Imports little."""

import _signal  # type: ignore[import-not-found]
import os

# A terminal sends these to a whole job.
FROM_TERMINAL = (_signal.SIGINT, _signal.SIGQUIT, _signal.SIGHUP, _signal.SIGWINCH)
PASSED_ON = (*FROM_TERMINAL, _signal.SIGTERM, _signal.SIGUSR1, _signal.SIGUSR2, _signal.SIGALRM)
STOPS = (_signal.SIGTSTP, _signal.SIGTTIN, _signal.SIGTTOU)


class Caught:
    """Signals as a descriptor to wait on. Those that are ignored stay so. For the main thread.

    A Python handler is not enough: it does not run if its signal comes just before a blocking
    call, or to another thread, until that call returns.
    """

    def __init__(self, *numbers: int) -> None:
        self.descriptor, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.numbers = [one for one in numbers if _signal.getsignal(one) != _signal.SIG_IGN]
        _signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        for number in self.numbers:
            _signal.signal(number, lambda *_: None)

    def take(self) -> bytes:
        """The numbers of those that have come, in order."""
        try:
            return os.read(self.descriptor, 256)
        except BlockingIOError:
            return b""

    def forget(self, *numbers: int) -> None:
        os.write(self._wake, bytes(one for one in self.take() if one not in numbers))

    def wait(self, other: int) -> bytes:
        """Takes the next signals, or none as soon as `other` can be read."""
        import select

        either = select.poll()
        for descriptor in (self.descriptor, other):
            either.register(descriptor, select.POLLIN)
        either.poll()
        return self.take()


def ignored_signals() -> list[int]:
    """Those that a plain child would inherit as ignored, as under nohup. Python adds two itself."""
    return [one for one in (*PASSED_ON, *STOPS) if _signal.getsignal(one) == _signal.SIG_IGN]


def stop_until_continued(stop: int) -> None:
    """Neither the stop nor the SIGCONT that ends it reaches a handler."""
    handlers = {one: _signal.signal(one, _signal.SIG_DFL) for one in (stop, _signal.SIGCONT)}
    os.kill(os.getpid(), stop)
    for number, handler in handlers.items():
        _signal.signal(number, handler)


def umask() -> int:
    """Read without setting it, which would race with other threads."""
    with open("/proc/self/status", "rb") as status:
        return int(status.read().partition(b"Umask:")[2].split()[0], 8)


def fill_closed_stdio() -> None:
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def say_soon(words: bytes) -> None:
    """Writes to stderr. A child may have filled that pipe, and must not hold up its launcher."""
    import threading
    from contextlib import suppress

    def write() -> None:
        with suppress(OSError):
            os.write(2, words)

    threading.Thread(target=write, daemon=True).start()


def release_pipes() -> None:
    """Lets go of stdin and stdout, so that the other end sees when the command closes them."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1):
        os.dup2(nothing, descriptor)
    os.close(nothing)
