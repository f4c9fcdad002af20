"""An execution provider here is the daemon's device that has it as its target."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensord.compat._daemon import accelerators, best_match, no_accelerator
from tensord_shm.protocol.status import Device

DRIVER = "onnxruntime"
CPU = "CPUExecutionProvider"
_RUNS_NOTHING = "AzureExecutionProvider"
"""The plain package lists it first, so many programs name it. It takes no operator."""

Options = Mapping[Any, Any]
Providers = Sequence[str | tuple[str, Options]]


def accelerator_for(providers: Providers | None, options: Sequence[Options] | None) -> Device | None:
    """The device of the first provider that has one, or None if the program asks for nothing before the CPU."""
    wanted: dict[str, Options] = {}
    for name, own_options in _with_options(providers or (), options):
        if name == CPU:
            break
        if name != _RUNS_NOTHING:
            wanted.setdefault(name, own_options)
    if not wanted:
        return None
    devices = accelerators(DRIVER)
    configured = [name for name in wanted if any(device.target == name for device in devices)]
    if not configured:
        raise ValueError(no_accelerator(DRIVER, next(iter(wanted))))
    working = {device.target for device in devices if device.available}
    name = min(configured, key=lambda name: name not in working)
    return best_match([device for device in devices if device.target == name], wanted[name])


def _with_options(providers: Providers, options: Sequence[Options] | None) -> list[tuple[str, Options]]:
    if isinstance(providers, str):
        providers = [providers]
    if options is not None and len(options) != len(providers):
        raise ValueError("providers and provider_options must be of the same length")
    return [
        (provider, options[position] if options else {}) if isinstance(provider, str) else provider
        for position, provider in enumerate(providers)
    ]
