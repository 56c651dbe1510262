"""An object in a Ray actor, whose errors and warnings arrive as if it were here."""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from samedevice.envs.pickling import Replier
from samedevice.errors import warn

SECONDS_TO_CLOSE = 3.0
# Ray sends a smaller argument with the call itself.
LARGE_BYTES = 100_000


class Lost(Exception):
    """The actor has died, or its machine has."""


@ray.remote
class _Host:
    """Messages are bytes, because arrays that Ray unpacks are read-only and pin its memory."""

    def __init__(self, kind: type, name: str) -> None:
        self._guest, self._reply = kind(), Replier(name)

    def call(self, message: bytes) -> bytes:
        method, arguments = pickle.loads(message)
        return _packed(self._reply(getattr(self._guest, method), *arguments))


class Remote:
    def __init__(self, kind: type, name: str, cpus: float, gpus: float) -> None:
        self.name = name
        host: Any = _Host
        options = {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": "SPREAD"}
        self._actor = host.options(**options).remote(kind, name)

    def send(self, method: str, *arguments: Any) -> "Remote":
        broadcast([self], method, *arguments)
        return self

    def receive(self, patience: float) -> Any:
        """Return the answer to the last call, and warn each time that `patience` runs out."""
        waited = 0.0
        while True:
            try:
                return pickle.loads(ray.get(self._answer, timeout=patience)).result()
            except GetTimeoutError:
                waited += patience
                warn(f"{self.name} has not answered for {waited:g} s (worker_timeout).")
            except RayError as error:
                raise Lost(f"{self.name} was lost ({type(error).__name__})") from error

    def post(self, message: Any) -> None:
        self._answer = self._actor.call.remote(message)

    def kill(self) -> None:
        ray.kill(self._actor)


def broadcast(remotes: Sequence[Remote], method: str, *arguments: Any) -> None:
    """Call a method of each. A large message is stored once, and crosses once to each machine."""
    message: Any = _packed((method, arguments))
    if len(remotes) > 1 and len(message) > LARGE_BYTES:
        message = ray.put(message)
    for remote in remotes:
        remote.post(message)


def close_all(remotes: list[Remote]) -> None:
    """Give each a moment to close what it holds."""
    if remotes and ray.is_initialized():
        broadcast(remotes, "close")
        answers = [remote._answer for remote in remotes]
        with suppress(RayError):
            ray.wait(answers, num_returns=len(answers), timeout=SECONDS_TO_CLOSE)
        for remote in remotes:
            remote.kill()
    remotes.clear()


def _packed(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
