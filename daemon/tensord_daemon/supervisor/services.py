"""The parts of the supervisor that all connections share, put together."""

import resource
import time

from tensord_daemon import heap
from tensord_daemon.config import Config
from tensord_daemon.machine_limits import thread_budget
from tensord_daemon.supervisor.blame import Strikes
from tensord_daemon.supervisor.budgets import Budgets
from tensord_daemon.supervisor.cameras.kept_frames import KeptFrames
from tensord_daemon.supervisor.cameras.registry import CameraRegistry
from tensord_daemon.supervisor.clients.lifetimes import FileLifetimes
from tensord_daemon.supervisor.directory import RuntimeDirectory
from tensord_daemon.supervisor.models.cache import Cache, default_folder
from tensord_daemon.supervisor.models.exports import Exports
from tensord_daemon.supervisor.models.served import OnSwap, ServedModels
from tensord_daemon.supervisor.models.store import ModelStore
from tensord_daemon.supervisor.models.trials import Trials
from tensord_daemon.supervisor.processes.devices import DeviceRegistry, KnownDevice
from tensord_daemon.supervisor.processes.worker import WorkerContext
from tensord_daemon.supervisor.processes.workers import Workers


class Services:
    def __init__(
        self, directory: RuntimeDirectory, config: Config, devices: dict[str, KnownDevice], on_swap: OnSwap
    ) -> None:
        self.config = config
        self.config_error = ""
        """Why the latest reload was refused."""
        self.started = time.monotonic()

        heap.keep_no_large_blocks()
        settings = config.service
        self.budgets = Budgets(config.limits, _raise_open_files_limit())
        self.lifetimes = FileLifetimes()
        self.strikes = Strikes(time.monotonic)
        self.workers = Workers(
            WorkerContext(directory, settings, self.strikes), settings.threads or thread_budget()
        )
        self.devices = DeviceRegistry(devices, self.workers)
        cache = Cache(default_folder("cache"), settings.cache_size)
        self.trials = Trials(self.devices, self.workers, self.budgets, cache)
        self.exports = Exports(default_folder("state"), self.devices, cache)
        self.models = ModelStore(self.devices, self.trials, self.workers, self.budgets, self.strikes)
        self.served = ServedModels(self.models, self.trials, self.budgets, on_swap)
        self.cameras = CameraRegistry(self.workers.context, KeptFrames(self.budgets, self.lifetimes))

    def reconfigure(self, config: Config, devices: dict[str, KnownDevice]) -> None:
        self.config, self.config_error = config, ""
        self.budgets.set_limits(config.limits)
        self.devices.known = devices
        self.trials.cache.max_bytes = config.service.cache_size
        self.workers.context.settings = config.service
        self.workers.configure()
        self.strikes.clear()
        self.served.apply(config.models)
        self.cameras.apply(config)


def _raise_open_files_limit() -> int:
    """Workers inherit the new limit, which is returned."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most
