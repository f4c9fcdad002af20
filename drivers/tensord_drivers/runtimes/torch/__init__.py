"""PyTorch: exported programs and TorchScript."""

from tensord_drivers.runtimes.torch.driver import TorchDriver

__all__ = ["TorchDriver"]
