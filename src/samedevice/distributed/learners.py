"""Data-parallel learning. This process is the first learner, and the others are Ray actors."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, NamedTuple

import ray
import torch
import torch.distributed as dist

from samedevice.algorithms.learnable import Clock
from samedevice.config import Options, references
from samedevice.data.rollout import Rollout
from samedevice.distributed.remote import Lost, Remote, broadcast, close_all
from samedevice.distributed.session import Session, is_abroad, require_free, require_room
from samedevice.envs.pickling import CloudpickleWrapper
from samedevice.envs.spaces import Arrays
from samedevice.errors import OptionError, Restarts
from samedevice.training.learner import Blueprint, Learner


class SharedLearner(Learner):
    """Every learner holds the whole state, so a lost one is rebuilt from this one's."""

    def __init__(self, blueprint: Blueprint, options: Options) -> None:
        super().__init__(blueprint, options)
        if self.placement.device.type == "mps":
            raise OptionError("several learners need device 'cpu' or 'cuda'.", "learners")
        contents = blueprint, references.resolved(options.encoder)
        self._parcel = CloudpickleWrapper.of(
            "the networks", contents, abroad=is_abroad(options.ray_address)
        )
        self._gpus = int(self.placement.device.type == "cuda")
        self._replicas: list[Remote] = []
        self._idle: list[Remote] = []
        self._restarts, self._meeting = Restarts(), ExitStack()
        self._session = Session(options.ray_address)
        try:
            require_room(options.learners, "learners", 1, self._gpus, "Lower learners.")
        except BaseException:
            self.close()
            raise

    def set_options(self, options: Options) -> None:
        super().set_options(options)
        self._together(lambda: None, "set_options", options.without_code())

    def begin_iteration(self, clock: Clock) -> None:
        while not self._replicas:
            try:
                self._gather()
            except Lost as loss:
                self._lose(str(loss))
        self._together(lambda: Learner.begin_iteration(self, clock), "begin_iteration", clock)

    def update(self, rollout: Rollout, clock: Clock) -> None:
        self._together(lambda: Learner.update(self, rollout, clock), "update", rollout, clock)

    def end_iteration(self, clock: Clock) -> dict[str, float]:
        return self._together(lambda: Learner.end_iteration(self, clock), "end_iteration", clock)

    def close(self) -> None:
        self._disband()
        close_all(self._idle)
        self._session.close()

    def _together(self, here: Callable[[], Any], method: str, *arguments: Any) -> Any:
        """After a loss this learner finishes the iteration alone."""
        broadcast(self._replicas, "call", method, *arguments)
        try:
            result = here()
            is_broken = self._replicas and not self.peers.is_joined
            try:
                for replica in self._replicas:
                    replica.receive(self.options.worker_timeout)
            except Lost as loss:
                self._lose(str(loss))
            else:
                if is_broken:
                    self._lose("the connection between the learners broke")
        except BaseException:
            self._disband()  # the others may be waiting in a collective
            raise
        return result

    def _lose(self, loss: str) -> None:
        self._disband()
        self._restarts.count(loss, self.options.max_restarts)

    def _disband(self) -> None:
        self.peers.leave()
        close_all(self._replicas)
        self._meeting.close()

    def _gather(self) -> None:
        options, patience = self.options, self.options.worker_timeout
        try:
            self._recruit()
            device = "cuda" if self._gpus else "cpu"
            theirs = options.without_code().model_copy(update={"device": device})
            broadcast(self._replicas, "build", self._parcel, theirs, self.weights(), self.state())
            for replica in self._replicas:
                replica.receive(patience)
            meeting, store = self._open_meeting()
            for rank, replica in enumerate(self._replicas, 1):
                replica.send("join", meeting, rank)
            self.peers.join(meeting.group(store, 0, self.placement.device))
            for replica in self._replicas:
                replica.receive(patience)
        except BaseException:
            self._disband()
            raise

    def _recruit(self) -> None:
        """Ray does not know which GPU this process uses. An actor that gets it only holds it."""
        mine = _seat(self.placement.device.index) if self._gpus else None
        while (rank := len(self._replicas) + 1) < self.options.learners:
            require_free(self.options.learners - rank, "further learners", 0, self._gpus)
            self._replicas.append(Remote(_Replica, f"learner {rank}", 0, self._gpus))
            if (
                mine
                and self._replicas[-1].send("seat").receive(self.options.worker_timeout) == mine
            ):
                self._idle.append(self._replicas.pop())

    def _open_meeting(self) -> tuple["_Meeting", Any]:
        size, seconds = self.options.learners, self.options.worker_timeout
        if Session.is_local:  # a TCP store would listen on every interface
            folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            path = os.path.join(self._meeting.enter_context(folder), "store")
            meeting = _Meeting(path, None, size, seconds)
            return meeting, meeting.store()
        host = ray.util.get_node_ip_address()
        store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        return _Meeting(host, store.port, size, seconds), store


class _Meeting(NamedTuple):
    """How the learners find each other. The group is their own, not the process's default one."""

    place: str
    port: int | None
    size: int
    seconds: float

    def store(self) -> Any:
        if self.port is None:
            return dist.FileStore(self.place, self.size)
        return dist.TCPStore(self.place, self.port)

    def group(self, store: Any, rank: int, device: torch.device) -> Any:
        timeout = timedelta(seconds=self.seconds)
        backends: Any = dist
        if device.type == "cuda" and dist.is_nccl_available():
            return backends.ProcessGroupNCCL(store, rank, self.size, timeout)
        gloo = backends.ProcessGroupGloo
        if "GLOO_SOCKET_IFNAME" in os.environ:
            return gloo(store, rank, self.size, timeout)
        settings = gloo._Options()
        settings._timeout = timeout
        settings._devices = [gloo.create_device(hostname=ray.util.get_node_ip_address())]
        return gloo(store, rank, self.size, settings)


def _seat(index: int) -> tuple[str, str]:
    """The machine, and the GPU as the driver numbers it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu = visible.split(",")[index].strip() if visible else str(index)
    return ray.get_runtime_context().get_node_id(), gpu


class _Replica:
    """The far side: a `Learner`."""

    def seat(self) -> tuple[str, str]:
        return _seat(0)

    def build(
        self,
        parcel: CloudpickleWrapper[Any],
        options: Options,
        weights: Arrays,
        state: dict[str, Any],
    ) -> None:
        blueprint, encoder = parcel.open()
        self._learner = Learner(blueprint, options.model_copy(update={"encoder": encoder}))
        self._learner.restore(weights, state)

    def join(self, meeting: _Meeting, rank: int) -> None:
        learner = self._learner
        learner.peers.join(meeting.group(meeting.store(), rank, learner.placement.device))

    def call(self, method: str, *arguments: Any) -> None:
        learner, clock = self._learner, arguments[-1]
        try:
            with learner.working(clock.steps if isinstance(clock, Clock) else 0):
                getattr(learner, method)(*arguments)
        except BaseException:
            learner.peers.leave()  # which ends the others' wait for this one
            raise

    def close(self) -> None:
        self._learner.peers.leave()
